"""Three members of etcd at its defaults, and aetcd as their client."""

import asyncio
import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
from dataclasses import dataclass

from tests.system.processes import eventually

_CLIENT_PORT, _PEER_PORT = 23790, 23800
_LEASE_SECONDS = 60


def install():
    if not (shutil.which("etcd") and shutil.which("etcdctl")):
        install_packages("etcd-server", "etcd-client")


def install_packages(*names):
    assert os.geteuid() == 0 and shutil.which("apt-get"), f"install {' and '.join(names)}, and try again"
    subprocess.run(["apt-get", "update", "-qq"], check=True)
    subprocess.run(["apt-get", "install", "-qqy", *names], check=True)


@contextlib.contextmanager
def running(root):
    install()
    network = f"127.{1 + secrets.randbelow(254)}.{secrets.randbelow(256)}"
    hosts = [f"{network}.{number}" for number in (1, 2, 3)]
    with contextlib.ExitStack() as stack:
        members = [stack.enter_context(contextlib.closing(Member(root, host, hosts))) for host in hosts]
        etcd = Etcd(members)
        eventually(etcd.is_healthy)
        yield etcd


class Member:
    def __init__(self, root, host, hosts):
        self.host, self.url, self._log = host, f"http://{host}:{_CLIENT_PORT}", root / f"etcd-{host}.log"
        self._command = [
            "etcd",
            f"--name={host}",
            f"--data-dir={root}/etcd-{host}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls=http://{host}:{_PEER_PORT}",
            f"--initial-advertise-peer-urls=http://{host}:{_PEER_PORT}",
            f"--initial-cluster={','.join(f'{each}=http://{each}:{_PEER_PORT}' for each in hosts)}",
        ]
        self.start()

    def start(self):
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log, env=_environment())
        self.pid = self._process.pid

    def close(self):
        self._process.kill()
        self._process.wait()


class Etcd:
    def __init__(self, members):
        self.members, self.doors = members, [ControlSocket(member.host) for member in members]

    def door(self, member):
        return ControlSocket(member.host)

    def is_healthy(self):
        return self._etcdctl("endpoint", "health").returncode == 0

    def leader(self):
        def find():
            answers = json.loads(self._etcdctl("endpoint", "status", "--write-out=json").stdout or "null") or []
            statuses = {each["Endpoint"]: each["Status"] for each in answers}
            leading = [url for url, status in statuses.items() if status.get("leader") == status["header"]["member_id"]]
            return next((member for member in self.members if member.url in leading), None)

        return eventually(find)

    def revive(self, member):
        member.close()
        member.start()
        eventually(self.is_healthy)

    def check_perf(self):
        """Writes a second, by etcd's own benchmark. That fails below its target, and tells the throughput anyway."""
        done = self._etcdctl("check", "perf", "--load=xl")
        found = re.search(r"Throughput (?:is|too low:) (\d+) writes/s", done.stdout)
        assert found, f"etcdctl told no throughput:\n{done.stdout[-500:]}{done.stderr[-500:]}"
        return int(found[1])

    def _etcdctl(self, *args):
        command = ["etcdctl", f"--endpoints={','.join(member.url for member in self.members)}", *args]
        return subprocess.run(command, capture_output=True, text=True, env=_environment())


def _environment():
    """Without the settings and proxies of whoever runs this."""
    return {"PATH": os.environ["PATH"]}


@dataclass(frozen=True)
class ControlSocket:
    host: str

    @contextlib.asynccontextmanager
    async def open(self):
        import aetcd

        # By default, all of a process's gRPC clients would share one connection, as separate programs cannot.
        options = {"grpc.enable_http_proxy": 0, "grpc.use_local_subchannel_pool": 1}
        async with aetcd.Client(self.host, _CLIENT_PORT, options=options) as client:
            yield Client(client)


class Client:
    def __init__(self, client):
        self._client, self._leases = client, {}

    def put(self, key, value):
        return self._client.put(key.encode(), value)

    async def get(self, key):
        found = await self._client.get(key.encode())
        return None if found is None else found.value

    async def list(self, prefix):
        return {found.key.decode(): found.value for found in await self._client.get_prefix(prefix.encode())}

    async def watch(self, key):
        """Start a watch, and return an async iterator of the key's later values."""
        events = await self._client.watch(key.encode())
        return (event.kv.value async for event in events)

    @contextlib.asynccontextmanager
    async def lock(self, name):
        """aetcd's own lock, for which all waiters race whenever it is released."""
        lock = self._client.lock(name.encode(), _LEASE_SECONDS)
        await lock.acquire(timeout=None)
        yield
        await lock.release()

    @contextlib.asynccontextmanager
    async def queued_lock(self, name):
        """The lock service in etcd's server, at its best: a contender keeps one lease for all of its turns."""
        from aetcd import rpc

        if (contender := asyncio.current_task()) not in self._leases:
            self._leases[contender] = (await self._client.lease(_LEASE_SECONDS)).id
        lease = self._leases[contender]
        # aetcd has no LockRequest. These two messages have its fields, 1 and 2, and protobuf merges what is joined.
        fields = rpc.PutRequest(key=name.encode()), rpc.LeaseGrantRequest(ID=lease)
        request = b"".join(field.SerializeToString() for field in fields)
        await self._client.channel.unary_unary("/v3lockpb.Lock/Lock")(request)
        yield
        await self._client.delete(f"{name}/{lease:x}".encode())

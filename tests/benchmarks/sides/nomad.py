"""One Nomad agent, as server and client, running `raw_exec` tasks.

Nomad reaches out unless told not to, so it runs as nobody in a network namespace that has only loopback.
That is also its fastest: without root it makes no cgroups. Task logs are off, and it collects no allocations.
"""

import contextlib
import ctypes
import http.client
import json
import os
import pwd
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.system.processes import TIMEOUT, Family

_PREFIX = Path(__file__).parents[3] / ".peers" / "nomad"
_MHZ_OF_A_CORE = 1000
_CLONE_NEWNET = 0x40000000


def find():
    return shutil.which("nomad") or shutil.which("nomad", path=_PREFIX / "bin")


def install():
    if not find():
        assert shutil.which("micromamba"), "put nomad on PATH, or micromamba to install it with, and try again"
        subprocess.run(["micromamba", "create", "-qy", "-p", _PREFIX, "-c", "conda-forge", "nomad"], check=True)
    return find()


@contextlib.contextmanager
def running(cores, mib):
    assert os.geteuid() == 0, "it takes root to give Nomad a network namespace"
    nobody = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory(prefix="nomad-bench-") as scratch:
        home, family = Path(scratch), Family(scratch)
        os.chown(home, nobody.pw_uid, nobody.pw_gid)
        program = shutil.copy(install(), home)  # Where it is installed, nobody may be unable to read it.
        (home / "agent.hcl").write_text(_settings(home, cores, mib))
        command = [
            *("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"),
            *("setpriv", f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"),
            *(program, "agent", "-config=agent.hcl"),
        ]
        environment, log = {"HOME": scratch, "PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}, home / "agent.log"
        with log.open("wb") as output:
            agent = subprocess.Popen(command, cwd=home, env=environment, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + TIMEOUT
            while "node registration complete" not in log.read_text():
                assert agent.poll() is None and time.monotonic() < deadline, f"no Nomad:\n{log.read_text()[-2000:]}"
                time.sleep(0.1)
            yield ControlSocket(agent.pid)
        finally:
            family.end()
            agent.kill()
            agent.wait()


def _settings(home, cores, mib):
    return f"""
        data_dir = "{home}/data"
        bind_addr = "127.0.0.1"
        disable_update_check = true
        advertise {{
            http = "127.0.0.1"
            rpc = "127.0.0.1"
            serf = "127.0.0.1"
        }}
        consul {{
            auto_advertise = false
            server_auto_join = false
            client_auto_join = false
        }}
        server {{
            enabled = true
            bootstrap_expect = 1
        }}
        client {{
            enabled = true
            network_interface = "lo"
            cpu_total_compute = {cores * _MHZ_OF_A_CORE}
            memory_total_mb = {mib}
            gc_max_allocs = 10000
            options = {{
                "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
            }}
        }}
        plugin "raw_exec" {{
            config {{
                enabled = true
            }}
        }}
    """


@dataclass(frozen=True)
class ControlSocket:
    agent: int

    @contextlib.asynccontextmanager
    async def open(self):
        """This moves the calling process into the agent's network namespace for good."""
        with open(f"/proc/{self.agent}/ns/net") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot enter Nomad's network namespace")
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", 4646, timeout=TIMEOUT)) as connection:
            yield Client(connection)


class Client:
    def __init__(self, connection):
        self._connection = connection

    async def run_job(self, name, program, count, cores, mib):
        task = {
            "Name": "task",
            "Driver": "raw_exec",
            "Config": {"command": program},
            "Resources": {"CPU": cores * _MHZ_OF_A_CORE, "MemoryMB": mib},
            "LogConfig": {"Disabled": True},
        }
        job = {"ID": name, "Type": "batch", "TaskGroups": [{"Name": "all", "Count": count, "Tasks": [task]}]}
        self._ask("POST", "/v1/jobs", json.dumps({"Job": job}))
        index = complete = 0
        deadline = time.monotonic() + 5 * TIMEOUT
        while complete < count:  # Each query blocks until the summary has changed.
            summary = self._ask("GET", f"/v1/job/{name}/summary?index={index}")
            index, complete = summary["ModifyIndex"], summary["Summary"]["all"]["Complete"]
            assert not summary["Summary"]["all"]["Failed"] and time.monotonic() < deadline, summary

    async def successes(self, name):
        states = (each["TaskStates"]["task"] for each in self._ask("GET", f"/v1/job/{name}/allocations"))
        return sum(state["State"] == "dead" and not state["Failed"] for state in states)

    def _ask(self, method, path, body=None):
        self._connection.request(method, path, body)
        response = self._connection.getresponse()
        content = response.read()
        assert response.status == 200, content
        return json.loads(content)

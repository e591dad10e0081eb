"""Patroni with PostgreSQL. It uses the JSON gateway, and keeps its leader's key on a lease."""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.clients.rigs import Programs
from tests.system.faults.host import require_root_and
from tests.system.harness import eventually

pytestmark = pytest.mark.thorough

_POSTGRESQL = max(Path("/usr/lib/postgresql").glob("*/bin/postgres"), default=None)
_SCOPE = "demo"
# The capability lets `postgres` read this Python, which may be installed under root's home directory.
# The IPC namespace takes a killed server's shared memory away with it.
_AS_POSTGRES = (
    *("unshare", "--ipc", "setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
)


class Member:
    """One Patroni, and the PostgreSQL server that it runs."""

    def __init__(self, root, host, number, etcd3):
        self.name, self._port = f"pg{number}", 5432 + number
        self._api = f"127.0.0.1:{8008 + number}"
        self.programs = Programs(root / self.name, (*host.prefix, *_AS_POSTGRES))
        shutil.chown(self.programs.home, "postgres")
        (self.programs.home / "patroni.yml").write_text(json.dumps(self._settings(etcd3)))
        self.patroni = self.programs.start("patroni", Path(sys.executable).with_name("patroni"), "patroni.yml")

    def close(self):
        self.programs.close()

    def sql(self, statement, code=0):
        """The statement's result. With `code=None`, a failure gives an empty string."""
        server = "--host=127.0.0.1", f"--port={self._port}"
        psql = _POSTGRESQL.with_name("psql"), *server, "--no-align", "--tuples-only"
        return self.programs.run(*psql, "--command", statement, code=code).stdout.strip()

    def status(self):
        """What Patroni's own API says of this member."""
        return json.loads(self.programs.run("curl", "--silent", f"{self._api}/patroni", code=None).stdout or "{}")

    def is_primary(self):
        status = self.status()
        return status.get("role") == "primary" and not status.get("cluster_unlocked")

    def await_cycle(self):
        """Wait until Patroni has read the cluster's state and acted on it once more. It logs that as "no action"."""

        def cycles():
            return self.patroni.stderr.read_text().count("no action")

        before = cycles()
        self.patroni.until(lambda: cycles() >= before + 2)  # The first may have begun before this call.

    def _settings(self, etcd3):
        address, home = f"127.0.0.1:{self._port}", self.programs.home
        return {
            "scope": _SCOPE,
            "name": self.name,
            "etcd3": etcd3,
            "restapi": {"listen": self._api, "connect_address": self._api},
            "bootstrap": {"dcs": {"ttl": 20, "loop_wait": 1, "retry_timeout": 9}, "initdb": ["no-sync"]},
            "watchdog": {"mode": "off"},
            "postgresql": {
                "listen": address,
                "connect_address": address,
                "bin_dir": str(_POSTGRESQL.parent),
                "data_dir": f"{home}/data",
                "authentication": {"superuser": {"username": "postgres"}, "replication": {"username": "replicator"}},
                "basebackup": ["no-sync", {"checkpoint": "fast"}],
                "pg_hba": ["host all,replication all 127.0.0.1/32 trust"],
                "parameters": {"unix_socket_directories": "", "dynamic_shared_memory_type": "mmap", "fsync": "off"},
            },
        }


@pytest.fixture
def start_member(host):
    require_root_and("curl", "setpriv", "unshare")
    if _POSTGRESQL is None:
        pytest.skip("needs postgresql")
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raftctl-patroni-")))
        shutil.chown(root, "postgres")
        yield lambda number, etcd3: stack.enter_context(contextlib.closing(Member(root, host, number, etcd3)))


def test_patroni_keeps_its_primary_through_kills_of_the_leader_and_fails_over_when_it_dies(start_member, managers):
    def leader_key():
        with managers.cluster.leader().connect() as client:
            return client.kv.get(f"/service/{_SCOPE}/leader")

    etcd3 = {"hosts": [url.removeprefix("http://") for url in managers.urls]}
    first = start_member(1, etcd3)
    first.patroni.until(first.is_primary)
    second = start_member(2, etcd3)
    second.patroni.until(lambda: second.status().get("replication_state") == "streaming")
    first.sql("create table rounds (number int)")
    key, started = leader_key(), first.sql("select pg_postmaster_start_time()")
    assert key.value == b"pg1"

    for number in managers.leader_kills():
        first.await_cycle()
        second.await_cycle()
        first.sql(f"insert into rounds values ({number})")

    assert leader_key() == key
    assert first.sql("select pg_postmaster_start_time()") == started, "the primary was demoted for a while"
    eventually(lambda: second.sql("select count(*) from rounds", code=None) == "3")
    assert not second.is_primary()

    first.programs.kill()

    second.patroni.until(second.is_primary)
    assert leader_key().value == b"pg2"
    second.sql("insert into rounds values (3)")
    assert second.sql("select count(*) from rounds") == "4"

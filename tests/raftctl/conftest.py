import contextlib
import signal
import subprocess

import pytest

from raftctl.runner.spawner import Spawner
from raftctl.runner.state import StateStore
from tests.raftctl.host import Host
from tests.system.payloads import Gate
from tests.system.processes import Family


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    family = Family(tmp_path)
    usual = signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # As for a daemon that a script starts with `&`.
    with contextlib.closing(Spawner()) as spawner:
        signal.signal(signal.SIGQUIT, usual)
        yield Host(tmp_path / "t1", spawner)
    family.end()


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path)


@pytest.fixture
def gated(gate):
    return ["env", "RAFTCTL_SLOT=0", "RAFTCTL_NODE=here", *gate.command("echo done")]


@pytest.fixture
def state_store(tmp_path):
    with contextlib.closing(StateStore(tmp_path / "tasks.db")) as made:
        yield made


@pytest.fixture
def nest(tmp_path):
    """Fills a folder with more levels of others than Python can recurse through."""
    yield lambda folder: subprocess.run(["mkdir", "-p", "deep/" + "a/" * 1100], cwd=folder, check=True)
    subprocess.run(["find", tmp_path, "-name", "deep", "-prune", "-exec", "rm", "-rf", "{}", "+"], check=True)

"""The systemd unit in the docs. Its command line is run as systemd would run it, though not by systemd."""

import configparser
import subprocess
from pathlib import Path

import pytest

from tests.system.harness import RAFTCTL, TIMEOUT, eventually
from tests.system.nodes.helpers import invite, undisturbed_tasks

UNIT = Path(__file__).parents[3] / "docs/examples/raftctl.service"


@pytest.mark.thorough
def test_one_line_serves_the_first_boot_and_a_restart_which_leaves_tasks_running(pair, manager, gate):
    unit = configparser.ConfigParser()
    unit.read(UNIT)
    assert unit["Service"]["KillMode"] == "process"
    node, made = pair.node(), invite(manager)
    arguments = f"join {made.peer} --name {node.name} --listen {node.listen}"
    _, *words = unit["Service"]["ExecStart"].replace("$RAFTCTL_ARGS", arguments).split()
    env = node.env | {"RAFTCTL_DATA_DIR": str(node.data_dir), "RAFTCTL_JOIN_CODE": made.code}

    def start():
        daemon = subprocess.Popen([RAFTCTL, *words], env=env, stdin=subprocess.DEVNULL)
        eventually(lambda: (node.data_dir / "node.json").exists() and (status := node.status()) and status.healthy)
        return daemon

    daemon = start()
    with undisturbed_tasks(manager, gate, node):
        daemon.terminate()
        assert daemon.wait(TIMEOUT) == 0

        assert start().pid == node.identify().pid

"""The `notify` command of a job that has an image."""

import pytest

from tests.system.containers.rigs import fill_registry, finish
from tests.system.harness import eventually

pytestmark = pytest.mark.thorough


def test_the_command_runs_in_the_image_with_the_alert_and_without_the_entry_point(hosts, layout):
    node = hosts.add()
    fill_registry(node, layout)
    page = 'echo "$BAKED $RAFTCTL_ALERT_EVENT"; exit 1'  # An attempt that fails is kept, with its output.

    task, _ = finish(node, command="exit 3", notify=[{"command": ["sh", "-c", page]}])

    def printed():
        attempts = (each for each in node.json("task", "ls") if each["job"].startswith("alert:"))
        return [node.run("task", "logs", each["id"], code=None).stdout for each in attempts]

    assert task.exit_code == 3
    eventually(lambda: "in failed\n" in printed())

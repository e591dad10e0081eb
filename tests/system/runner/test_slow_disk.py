"""A runner whose every sync takes two seconds."""

import time

import pytest

from tests.system.faults.slow_disk import SlowDisk
from tests.system.harness import TIMEOUT, eventually
from tests.system.runner.helpers import started, submit


@pytest.mark.thorough
def test_a_runner_with_a_slow_disk_keeps_its_session_while_tasks_start_end_and_are_collected(cluster, tmp_path):
    disk, manager = SlowDisk(tmp_path), cluster.add("--node-ttl", "2s")
    manager.run("node", "cordon", manager.name)
    runner = cluster.add_runner("--cpu", "4", prefix=["env", f"LD_PRELOAD={disk.env['LD_PRELOAD']}"])
    with manager.connect() as client:
        [bystander] = started(client.jobs, kept := submit(client.jobs, ["sleep", "600"]))
        disk.set_delay(2)
        began = time.monotonic()

        name = submit(client.jobs, ["true"], completions=8)
        assert client.jobs.wait(name, TIMEOUT).state == "succeeded"
        assert time.monotonic() - began > 2, "a task was started before its record had been synced"
        client.jobs.remove(name)
        cluster.add()  # The runner writes the new manager's address to node.json.
        eventually(lambda: [path.name for path in (runner.data_dir / "tasks").iterdir()] == [bystander.id])
        eventually(lambda: cluster.nodes[1].id in (runner.data_dir / "node.json").read_text())

        assert [(task.id, task.state) for task in client.jobs.tasks(kept)] == [(bystander.id, "running")]
        assert [each for each in client.events() if each.subject == runner.name and "down" in each.message] == []

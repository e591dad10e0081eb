"""A runner whose disk fills up under its tasks."""

import pytest

from raftctl.runner.task_directory import TaskDirectory
from tests.system.faults.disks import SmallDisk
from tests.system.harness import eventually, is_alive
from tests.system.runner.stories import ended, started, submit


@pytest.mark.thorough
def test_a_full_disk_stops_the_node_with_the_reason_and_loses_no_task_or_exit_code(cluster, mount, gate):
    disk, manager = mount(SmallDisk), cluster.add("--node-ttl", "2m")
    runner = cluster.add_runner(data_dir=disk.path / "node")
    with manager.connect() as client:
        jobs, there = client.jobs, {"node": runner.name}
        [bystander] = started(jobs, submit(jobs, ["sleep", "600"], constraints=there))
        [task] = started(jobs, name := submit(jobs, gate.command("echo out; exit 7"), constraints=there))
        disk.fill()
        gate.open()
        eventually(TaskDirectory(runner.data_dir / "tasks" / task.id).rest)
        eventually(lambda: not runner.is_running)
        checks = {check["name"]: check["detail"] for check in runner.json("status", code=1)["checks"]}
        assert "tasks.db: database or disk is full" in checks["daemon"]

        disk.free()
        runner.start()

        assert (ended(jobs, name).exit_code, len(gate.runs()), is_alive(bystander.pid)) == (7, 1, True)
    assert "4 bytes after the first 0 were not kept" in manager.run("task", "logs", task.id, code=1).stderr

"""Nodes whose disks are filled, by a task or by something else."""

import contextlib
import os
import sqlite3
import sys

import psutil
import pytest

from raftctl.runner.task_directory import SHARED_ROOT, TaskDirectory
from tests.system.faults.disks import LoopDisk, MediumDisk, SmallDisk
from tests.system.harness import TIMEOUT, eventually, is_alive
from tests.system.runner.helpers import ended, started, stdout, submit

pytestmark = pytest.mark.thorough

OUT_OF_SPACE = "out of disk space"
DRIP = "while :; do head -c 4M /dev/zero >> {}; sleep 0.02; done"
"""Shell code that fills a file, and goes on trying when the disk is full."""


class SmallDiskCluster:
    """A runner on a small disk, a manager that runs no tasks, and a bystander task that has 30 MiB of files."""

    def __init__(self, cluster, disk, **details):
        self.disk, self.manager = disk, cluster.add("--node-ttl", "2m")
        self.manager.run("node", "cordon", self.manager.name)
        self.runner = cluster.add_runner("--cpu", "8", data_dir=disk.path / "node", **details)
        self.client = self.manager.connect()
        self.jobs = self.client.jobs
        self.bystander = self.start("head -c 30M /dev/zero > kept; echo ready; exec sleep 600")

    def start(self, script, **fields):
        """Start a task, and return it once it has printed something."""
        [task] = started(self.jobs, submit(self.jobs, script, **fields))
        eventually(lambda: stdout(self.jobs, task))
        return task

    def run(self, command, **fields):
        return ended(self.jobs, submit(self.jobs, command, **fields))

    def directory(self, task):
        return TaskDirectory(self.runner.data_dir / "tasks" / task.id)

    def assert_unharmed(self):
        assert self.runner.is_running and is_alive(self.bystander.pid)
        assert (self.directory(self.bystander).work / "kept").stat().st_size == 30 * 2**20
        assert self.run(["true"]).state == "succeeded"


@pytest.fixture
def small_disk(cluster, mount):
    made = SmallDiskCluster(cluster, mount(MediumDisk))
    with made.client:
        yield made


def test_each_way_of_filling_the_disk_fails_only_that_task_and_frees_its_space(small_disk):
    scripts = {
        "at once": "head -c 300M /dev/zero > big",
        "ignoring the error": "head -c 300M /dev/zero > big 2> /dev/null; true",
        "ignoring SIGTERM": f"trap '' TERM; {DRIP.format('big')}",
        "a deleted file": f"exec 3> big; rm big; {DRIP.format('/dev/fd/3')}",
        "its output": "head -c 60M /dev/zero > big; yes | tee /dev/stderr",
        "its stdout alone": "head -c 300M /dev/zero",
        "in the background": f"(trap '' TERM; {DRIP.format('big')}) & sleep 0.1",
        "cleaning up after itself": [sys.executable, "-c", "import os; os.posix_fallocate(os.open('f', 65), 0, 2**30)"],
    }
    for way, script in scripts.items():
        task = small_disk.run(script, stop={"grace": "10m"})

        assert (task.state, OUT_OF_SPACE in task.reason) == ("failed", True), way
        assert small_disk.disk.free_mib() > 150, way
    small_disk.assert_unharmed()


def test_a_task_that_filled_the_disk_keeps_its_exit_code_and_the_end_of_its_output(small_disk, gate):
    command = gate.command("head -c 300M /dev/zero > big; printf 'last words'; exit 7")
    [running] = started(small_disk.jobs, name := submit(small_disk.jobs, command))
    supervisor = psutil.Process(running.pid).parent()
    small_disk.runner.pause()  # Both poll the disk. The task is to end by itself, before either does.
    supervisor.suspend()

    gate.open()
    eventually(lambda: not is_alive(running.pid))
    supervisor.resume()
    eventually(small_disk.directory(running).exit)
    small_disk.runner.resume()

    task = ended(small_disk.jobs, name)
    assert (task.exit_code, OUT_OF_SPACE in task.reason, stdout(small_disk.jobs, task)) == (7, True, "last words")
    assert not small_disk.directory(task).work.exists()


def test_the_task_that_grows_is_stopped_and_not_a_larger_one_that_does_not(small_disk):
    large = small_disk.start("head -c 90M /dev/zero > large; sleep 1; echo ready; exec sleep 600")

    assert OUT_OF_SPACE in small_disk.run(DRIP.format("big")).reason

    assert is_alive(large.pid)
    small_disk.assert_unharmed()


def test_a_task_that_fills_a_dir_disk_or_another_folder_is_stopped_and_those_files_stay(small_disk):
    small_disk.manager.run("disk", "create", "data", "--node", small_disk.runner.name)
    outside = small_disk.disk.path / "outside"

    assert OUT_OF_SPACE in small_disk.run(DRIP.format("$RAFTCTL_DISK_DATA/big"), disks=["data"]).reason

    [kept] = small_disk.runner.data_dir.glob("disks/*/big")
    assert kept.stat().st_size > 100 * 2**20
    kept.unlink()
    assert OUT_OF_SPACE in small_disk.run(f"exec 3> {outside}; {DRIP.format('/dev/fd/3')}").reason
    outside.unlink()
    small_disk.assert_unharmed()


def test_a_task_that_fills_the_disk_while_no_daemon_runs_is_stopped_by_its_supervisor(small_disk, gate):
    [task] = started(small_disk.jobs, name := submit(small_disk.jobs, gate.command(DRIP.format("big"))))
    small_disk.runner.kill()

    gate.open()

    eventually(small_disk.directory(task).final_state)
    assert small_disk.disk.free_mib() > 150
    small_disk.runner.start()
    assert OUT_OF_SPACE in ended(small_disk.jobs, name).reason
    small_disk.assert_unharmed()


def test_when_something_else_fills_the_disk_no_task_is_blamed_and_none_starts_until_there_is_room(small_disk, gate):
    jobs, runner = small_disk.jobs, small_disk.runner
    logger = small_disk.start("while :; do echo line; sleep 0.05; done")
    started(jobs, ending := submit(jobs, gate.command("exit 7")))

    small_disk.disk.fill()

    eventually(lambda: any(OUT_OF_SPACE in event.message for event in small_disk.client.events()))
    waiting = submit(jobs, ["true"])
    assert OUT_OF_SPACE in small_disk.manager.run("job", "why", waiting).stdout
    assert OUT_OF_SPACE in small_disk.client.nodes.inspect(runner.name).reason
    check = runner.check("disk")
    assert not check.ok and f"{runner.data_dir}/tasks" in check.detail and "raftctl job rm" in check.detail
    gate.open()
    assert ended(jobs, ending).reason == "exit code 7"
    runner.restart()
    assert [task.node for task in jobs.tasks(waiting)] == [None]

    small_disk.disk.free()

    assert jobs.wait(waiting, TIMEOUT).state == "succeeded"
    assert is_alive(logger.pid) and set(stdout(jobs, logger).split()) == {"line"}
    small_disk.assert_unharmed()


def test_results_and_failures_that_are_long_unread_stay_on_a_nearly_full_disk_and_no_task_starts(small_disk):
    jobs, runner = small_disk.jobs, small_disk.runner
    printed = small_disk.run("head -c 2M /dev/zero")
    written = small_disk.run("head -c 2M /dev/zero > model", outputs=["model"])
    failed = small_disk.run("head -c 2M /dev/zero > scratch; echo why >&2; exit 1")
    read = small_disk.run("head -c 2M /dev/zero")
    runner.stop()
    with contextlib.closing(sqlite3.connect(runner.data_dir / "tasks.db")) as db, db:
        db.execute("UPDATE tasks SET settled_at = unixepoch() - 30 * 86400 WHERE ending IS NOT NULL")
    runner.start()
    stdout(jobs, read)

    (small_disk.disk.path / "other").write_bytes(bytes(int(small_disk.disk.free_mib() - 12) * 2**20))

    eventually(lambda: not small_disk.directory(read).path.exists())
    eventually(lambda: OUT_OF_SPACE in (small_disk.client.nodes.inspect(runner.name).reason or ""))
    assert OUT_OF_SPACE in small_disk.manager.run("job", "why", waiting := submit(jobs, ["true"])).stdout
    assert [task.node for task in jobs.tasks(waiting)] == [None]
    assert (small_disk.directory(written).work / "model").stat().st_size == 2 * 2**20
    assert b"".join(jobs.output(failed.id, "stderr")) == b"why\n"
    assert len(stdout(jobs, printed)) == 2 * 2**20


def test_a_batch_task_that_prints_while_something_else_has_filled_the_disk_waits_and_loses_nothing(small_disk, gate):
    [task] = started(small_disk.jobs, name := submit(small_disk.jobs, gate.command("exec seq 1000000")))
    small_disk.disk.fill()
    eventually(lambda: not small_disk.runner.check("disk").ok)

    gate.open()
    eventually(lambda: not is_alive(task.pid) or psutil.Process(task.pid).io_counters().write_chars > 2**20)
    small_disk.disk.free()

    assert ended(small_disk.jobs, name).state == "succeeded"
    assert stdout(small_disk.jobs, task).split() == [str(number + 1) for number in range(10**6)]


def test_a_task_that_fails_because_another_has_filled_the_disk_is_run_again(small_disk, gate):
    complain = "[ $RAFTCTL_ATTEMPT != 1 ] || { echo 'write error: No space left on device' >&2; exit 1; }"
    started(small_disk.jobs, victim := submit(small_disk.jobs, gate.command(complain)))

    small_disk.run("head -c 300M /dev/zero > big; sleep 600")
    gate.open()

    assert small_disk.jobs.wait(victim, TIMEOUT).state == "succeeded"
    assert [task.state for task in small_disk.jobs.tasks(victim)] == ["lost", "succeeded"]


def test_a_task_is_placed_only_where_its_disk_space_is_free_and_is_held_to_it(small_disk):
    too_large = submit(small_disk.jobs, ["true"], resources={"disk_space": "180MiB"})
    limit = {"disk_space": "10MiB"}

    assert small_disk.run("head -c 9M /dev/zero > fits", resources=limit).state == "succeeded"
    for script in ("head -c 11M /dev/zero > big", "exec 3> big; rm big; head -c 11M /dev/zero >&3; sleep 600"):
        task = small_disk.run(script, resources=limit)
        assert (task.state, OUT_OF_SPACE in task.reason, "10 MiB" in task.reason) == ("failed", True, True)
    assert "10 MiB" in small_disk.run("head -c 11M /dev/zero", resources=limit).reason
    flagged = small_disk.manager.run(
        "run", "--disk-space", "1MiB", "--", "sh", "-c", "head -c 2M /dev/zero > f", code=None
    )
    assert flagged.returncode and OUT_OF_SPACE in flagged.stderr
    assert "180 MiB" in small_disk.manager.run("job", "why", too_large).stdout


def test_another_users_task_that_fills_its_own_file_system_is_stopped(cluster, mount):
    shared = mount(MediumDisk)
    script = f'mount --bind {shared.path} {SHARED_ROOT} && exec "$@"'
    node = cluster.add(prefix=["unshare", "--mount", "sh", "-c", script, "sh"])
    with node.connect() as client:
        task = ended(client.jobs, submit(client.jobs, DRIP.format("big"), user="nobody"))

    assert (OUT_OF_SPACE in task.reason, os.listdir(shared.path)) == (True, [])


def test_a_task_that_uses_up_the_bytes_or_the_inodes_of_ext4_is_stopped(cluster, mount):
    small_disk = SmallDiskCluster(cluster, mount(LoopDisk))
    with small_disk.client:
        for script in ("head -c 300M /dev/zero > big", "seq 1000000 | xargs touch; sleep 600"):
            assert OUT_OF_SPACE in small_disk.run(script).reason
        small_disk.assert_unharmed()


def test_a_node_that_cannot_start_on_a_full_disk_names_its_largest_directory_and_the_remedy(small_disk):
    small_disk.runner.stop()
    small_disk.disk.fill()

    refusal = small_disk.runner.run("start", "--label", "to-be=remembered", code=1).stderr

    assert f"{small_disk.runner.data_dir}/tasks" in refusal and "raftctl job rm" in refusal


def test_a_node_on_a_full_disk_is_demoted_and_learns_of_new_managers(cluster, mount):
    disk, first = mount(SmallDisk), cluster.add()
    small_disk = cluster.add(data_dir=disk.path / "node")
    cluster.add()
    disk.fill()

    first.run("node", "demote", small_disk.name)

    eventually(lambda: (status := small_disk.status()) and status.node.role == "runner")
    disk.fill()
    newcomer = cluster.add()
    eventually(lambda: newcomer.id in (small_disk.data_dir / "node.json").read_text())
    assert small_disk.is_running

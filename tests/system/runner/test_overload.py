"""Three managers whose tasks take all of their disk or their memory."""

import secrets
import shlex
import sys
from pathlib import Path

import pytest

from raftctl.runner.linux import cgroups
from statemachine.model.jobs.spec import Limits
from tests.system.faults.disks import MediumDisk
from tests.system.faults.host import require_root_and
from tests.system.harness import TIMEOUT, eventually
from tests.system.runner.helpers import ended, started, stdout, submit

pytestmark = pytest.mark.thorough


@pytest.fixture
def disks(cluster, mount):
    """Three managers, each on a tmpfs of 200 MiB."""
    mounted = [mount(MediumDisk) for _ in range(3)]
    for disk in mounted:
        cluster.add("--cpu", "2", data_dir=disk.path / "node")
    return mounted


@pytest.fixture
def confine(cluster):
    """Gives a function that makes a cgroup with this much memory, and returns the prefix of a command to run in it."""
    require_root_and()
    found, groups = cgroups.Cgroups.discover(), []

    def make(mib):
        name, limits = f"test-{secrets.token_hex(4)}", Limits(memory=mib * 2**20)
        if not (planned := found.plan(name, limits).groups):
            pytest.skip("needs the memory cgroup controller")
        groups.extend(planned)
        found.create(name, limits)
        return ["sh", "-c", f'echo $$ > {planned[0]}/cgroup.procs && exec "$@"', "sh"]

    yield make
    cluster.close()
    eventually(lambda: cgroups.remove(groups) or not any(Path(group).exists() for group in groups))


def hog(mib, seconds=600):
    return [sys.executable, "-IS", "-c", f"import time; held = b'x' * {mib * 2**20}; time.sleep({seconds})"]


def test_a_task_that_writes_more_than_the_disk_holds_fails_and_no_daemon_stops(cluster, disks):
    with cluster.leader().connect() as client:
        task = ended(client.jobs, submit(client.jobs, "head -c 300000000 /dev/zero > big"))

    assert (task.state, "out of disk space" in task.reason) == ("failed", True)
    assert all(disk.free_mib() > 150 for disk in disks)
    for node in cluster.nodes:
        eventually(node.is_healthy)


def test_a_lock_and_another_jobs_results_survive_a_job_that_fills_every_disk(cluster, disks):
    with cluster.followers()[0].connect() as client, client.lock("bystander", ttl=5) as held:
        jobs = client.jobs
        squares = submit(jobs, "sleep 0.3; echo $((RAFTCTL_ITEM * RAFTCTL_ITEM))", each=[str(n) for n in range(60)])
        fillers = [
            submit(jobs, "exec cat /dev/zero > big", constraints={"node": node.name}, retries=3)
            for node in cluster.nodes
        ]

        assert [jobs.wait(name, TIMEOUT).state for name in (*fillers, squares)] == [*["failed"] * 3, "succeeded"]

        failed = [task for name in fillers for task in jobs.tasks(name) if task.state == "failed"]
        assert ["out of disk space" in task.reason for task in failed] == [True] * 12
        results = {task.slot: stdout(jobs, task) for task in jobs.tasks(squares) if task.state == "succeeded"}
        assert results == {number: f"{number * number}\n" for number in range(60)}
        client.kv.put("still held", b"yes", if_held=held)
    for node in cluster.nodes:
        eventually(node.is_healthy)


def test_the_kernel_kills_tasks_and_no_daemon_when_they_take_all_the_memory(cluster, confine):
    for _ in range(3):
        cluster.add("--cpu", "6", prefix=confine(640))
    with cluster.leader().connect() as client:
        for number in range(100):
            client.kv.put(f"ballast/{number}", secrets.token_bytes(2**20))

        name = submit(client.jobs, hog(160, seconds=3), completions=18)
        client.jobs.wait(name, TIMEOUT)

        tasks = client.jobs.tasks(name)
    killed = [task for task in tasks if task.state != "succeeded"]
    assert len(tasks) == 18 and killed
    assert [(task.state, "out of memory" in task.reason) for task in killed] == [("failed", True)] * len(killed)
    for node in cluster.nodes:
        eventually(node.is_healthy)


def test_a_sigkill_just_after_the_kernel_killed_another_task_is_not_out_of_memory(cluster, confine, gate):
    with cluster.add(prefix=confine(300)).connect() as client:
        started(client.jobs, plain := submit(client.jobs, gate.command("kill -KILL $$")))

        assert "out of memory" in ended(client.jobs, submit(client.jobs, hog(400))).reason

        gate.open()
        assert ended(client.jobs, plain).reason == "exit code 137 (SIGKILL)"


def test_the_working_files_on_tmpfs_of_a_task_that_ran_out_of_memory_are_deleted(cluster, confine, mount):
    disk = mount(MediumDisk)
    node = cluster.add(prefix=confine(300), data_dir=disk.path / "node")
    with node.connect() as client:
        task = ended(client.jobs, submit(client.jobs, f"head -c 100M /dev/zero > big; {shlex.join(hog(400))}"))

    assert "out of memory" in task.reason
    assert disk.free_mib() > 150 and node.is_running

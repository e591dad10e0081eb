"""A disk has one writer at a time, whatever happens to leaders, daemons and supervisors."""

import contextlib
import os
import signal
import time

import psutil
import pytest

from tests.system.disks.rigs import Disk, Journal
from tests.system.faults.network import Network
from tests.system.harness import TIMEOUT, eventually, is_alive

pytestmark = pytest.mark.thorough


def running_task(client, job):
    return eventually(lambda: next((task for task in client.jobs.tasks(job) if task.state == "running"), None))


def check_takeover(journal, old):
    new = journal.await_turn(2, writes=10)
    before, after = journal.check()
    print(f"the new task's first write came {after[0].time - before[-1].time:.2f} s after the old one's last")
    assert (before[-1].token, before[-1].node) == (old.token, old.node)
    assert new.node != old.node


def test_jobs_that_contend_for_a_disk_never_overlap_through_leader_kills_and_restarts(cluster, tmp_path):
    cluster.form(3)
    with cluster.add_runner().connect() as observer, cluster.nodes[0].connect(timeout=TIMEOUT) as client:
        disks = [Disk(cluster, client, tmp_path / "export"), Disk(cluster, client, cluster.runners[0])]
        journals = [Journal(disk.folder) for disk in disks]
        for disk in disks * 2:
            disk.submit_writer(times=5, completions=10**4, concurrency=2)

        def await_progress():
            for journal in journals:
                journal.await_turn(len(journal.turns()) + 2)

        for victim in (cluster.leader, lambda: cluster.runners[0], cluster.leader):
            await_progress()
            (node := victim()).kill()
            cluster.leader()
            node.start()
        await_progress()

        for disk, journal in zip(disks, journals, strict=True):
            turns = journal.check()
            print(f"{len(turns)} leases of a {disk.info.kind} disk")
            assert {turn[0].job for turn in turns} == set(disk.jobs)
            assert {len(turn) for turn in turns[:-1]} == {5}
            assert [observer.jobs.inspect(job).failed for job in disk.jobs] == [0, 0]


def test_a_shared_disks_holder_that_is_cut_off_has_stopped_writing_before_the_next_starts(cluster, tmp_path):
    with contextlib.closing(Network(cluster)) as network:
        hosts = [network.add_host() for _ in range(3)]
        manager = cluster.add("--node-ttl", "2s", listen=hosts[0].at(7444), prefix=hosts[0].prefix)
        for host in hosts[1:]:
            cluster.add_runner(listen=host.at(7444), prefix=host.prefix)
        with manager.connect() as client:
            client.nodes.cordon(manager.name)
            disk = Disk(cluster, client, tmp_path / "export")
            disk.submit_writer(kind="service", stop={"grace": "1h"})
            old = (journal := Journal(disk.folder)).await_turn(1)

            network.cut_off(disk.node)

            check_takeover(journal, old)


@pytest.mark.parametrize("fault", ["daemon killed", "daemon frozen", "daemon and supervisor frozen"])
def test_a_shared_disks_holder_has_stopped_writing_before_the_next_starts(brisk, client, new_disk, tmp_path, fault):
    disk = new_disk(tmp_path / "export")
    job = disk.submit_writer(kind="service", stop={"grace": "1h"})
    old = (journal := Journal(disk.folder)).await_turn(1)
    holder, payload = disk.node, psutil.Process(running_task(client, job).pid)

    holder.kill() if "killed" in fault else holder.pause()
    if "supervisor" in fault:
        payload.parent().suspend()

    check_takeover(journal, old)
    assert not is_alive(payload.pid)
    token = disk.info.token
    holder.resume() if holder.is_running else holder.start()
    eventually(lambda: client.nodes.inspect(holder.name).state == "ready")
    assert (disk.info.token, len(journal.check())) == (token, 2)
    group = running_task(client, job).pid
    client.jobs.stop(job)
    os.killpg(group, signal.SIGKILL)  # Otherwise its writer would run on into later tests.


def test_a_shared_disks_holder_outlasts_a_stop_that_is_longer_than_its_usual_lease(brisk, client, new_disk, tmp_path):
    disk = new_disk(tmp_path / "export")
    job = disk.submit_writer(kind="service")
    old = (journal := Journal(disk.folder)).await_turn(1)
    task, holder = running_task(client, job), disk.node

    holder.stop()
    lapse = time.clock_gettime(time.CLOCK_BOOTTIME) + 4
    eventually(lambda: journal.turns()[-1][-1].time > lapse)
    holder.start()

    journal.await_turn(1, writes=len(journal.turns()[0]) + 10)
    assert (running_task(client, job).id, disk.info.token, len(journal.turns())) == (task.id, old.token, 1)


def test_jobs_wait_for_a_node_that_is_down_and_leave_no_lease_when_removed(brisk, runner, client, new_disk, tmp_path):
    disks = local, shared = new_disk(runner), new_disk(tmp_path / "export")
    jobs = local.submit_writer(kind="service"), shared.submit_writer(constraints={"node": runner.name})
    for disk in disks:
        Journal(disk.folder).await_turn(1)

    runner.kill()
    eventually(lambda: f"is on {runner.name}, which is down" in " ".join(client.jobs.why(jobs[0]).reasons))
    assert local.copies() == [runner.name]
    for job in jobs:
        client.jobs.stop(job)
        client.jobs.wait(job, TIMEOUT)
        client.jobs.remove(job)

    shared.await_state("ready")
    assert local.info.state == "releasing"  # Its task is still writing.
    runner.start()
    local.await_state("ready")
    assert [(disk.info.holder, disk.info.waiting) for disk in disks] == [(None, [])] * 2

"""A manager whose disk takes seconds to sync."""

import asyncio
import threading
import time

import pytest

import statemachine as sm
from statemachine.raft.storage.disk import DiskStorage
from tests.system.faults.checks import assert_agreement, assert_nothing_lost
from tests.system.faults.clients import Writers
from tests.system.faults.slow_disk import SlowDisk
from tests.system.harness import eventually


@pytest.mark.thorough
@pytest.mark.parametrize(("delay", "seconds"), [(2, 20), (0.9, 12)])
def test_a_leader_with_a_slow_disk_hands_over_and_loses_no_lock_or_task(cluster, delay, seconds):
    disk, slow = SlowDisk(cluster.root), cluster.node()
    slow.env |= disk.env
    slow.bootstrap()
    cluster.nodes.append(slow)
    others = [cluster.add(), cluster.add()]
    slow.run("run", "--detach", "--name", "long", "--node", slow.name, "--", "sleep", "600")
    pid = eventually(lambda: slow.json("task", "ls")[0]["pid"])
    assert cluster.leader() is slow

    with slow.connect() as client, client.lock("bystander", ttl=10) as held, Writers([slow, *others]) as writers:
        disk.set_delay(delay)
        end = time.monotonic() + seconds
        client.jobs.submit(sm.Job(name="short", command=["true"], completions=2, constraints={"node": slow.name}))
        eventually(lambda: client.status().leader in [node.name for node in others])
        check = eventually(lambda: (found := slow.check("log")) and not found.ok and found)
        while time.monotonic() < end:
            writers.await_writes()
        disk.set_delay(0)

        assert "slow" in check.detail and str(slow.data_dir) in check.detail
        client.kv.put("fenced", b"", if_held=held)
        assert client.jobs.wait("short").state == "succeeded"
        assert [task.attempt for task in client.jobs.tasks("short")] == [1, 1]
        assert [(task.state, task.pid) for task in client.jobs.tasks("long")] == [("running", pid)]

    assert [event for event in slow.json("events") if "is down" in event["message"]] == []
    assert writers.failures == []
    assert_nothing_lost(slow, writers.acknowledged)
    assert_agreement(*cluster.nodes)


async def test_an_embedding_programs_loop_runs_while_a_write_waits_for_the_disk(tmp_path, monkeypatch):
    may_sync, save = threading.Event(), DiskStorage.save

    def save_when_allowed(*arguments):
        assert may_sync.wait(10), "the loop was blocked by the save"
        save(*arguments)

    async with sm.AsyncReplica.bootstrap(tmp_path / "node", listen="127.0.0.1:0") as replica:
        await replica.kv.put("key", b"old")
        monkeypatch.setattr(DiskStorage, "save", save_when_allowed)
        write = asyncio.create_task(replica.kv.put("key", b"new"))

        assert not (await asyncio.wait([write], timeout=0.2))[0]
        assert (await replica.kv.get("key")).value == b"old"

        may_sync.set()
        await write

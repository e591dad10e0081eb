"""Snapshots are made and sent beside the writes, and adopted only whole and verified."""

import os
import threading

import msgspec

from statemachine.raft.messages import Append, Chunk, Unreadable
from statemachine.raft.storage import snapshot_file
from tests.errors import raises_code
from tests.statemachine.raft.rig import values


def c_behind_a_snapshot(new_rig, **settings):
    rig = new_rig(**settings)
    rig.partition("ab")
    rig.commit("a", *values("v", 5))
    rig.compact("a")
    return rig


def chunks_sent(rig):
    return [message for _, message in rig.sent if isinstance(message, Chunk)]


def test_a_follower_that_is_behind_the_log_gets_the_snapshot_in_pieces(new_rig):
    rig = c_behind_a_snapshot(new_rig, chunk_bytes=32)

    rig.heal()
    rig.commit("a", "during")

    assert rig["c"].items == [*values("v", 5), "during"]
    assert len(chunks_sent(rig)) > 3
    assert all(len(chunk.data) <= 32 for chunk in chunks_sent(rig))


def test_a_follower_that_needs_a_snapshot_commits_none_of_its_own_tail(new_rig):
    rig = new_rig(chunk_bytes=32)
    rig.partition("bc")
    rig.write("a", "ghost")
    rig.elect("b")
    rig.commit("b", *values("v", 5))
    rig.compact("b")
    ever_applied = set()
    rig["a"].loop.create_task(rig["a"].engine.stepped.wait(lambda: ever_applied.update(rig["a"].items)))

    rig.heal()
    rig.run()

    assert ever_applied == set(values("v", 5))
    assert "ghost" not in rig.acknowledged


def test_a_damaged_snapshot_is_refused_and_the_leader_makes_a_new_one(new_rig):
    rig = c_behind_a_snapshot(new_rig, automatic=True)
    index = rig.disks["a"].head.snapshot.index
    damaged = bytearray(rig.disks["a"].snapshots[index])
    damaged[-12] ^= 1
    rig.disks["a"].snapshots[index] = bytes(damaged)

    rig.heal()
    rig.run(0.5)
    assert chunks_sent(rig) and rig["c"].items == []
    assert rig["a"].engine.responsive()["c"] < index

    rig.commit("a", "x")
    assert rig.run(5, lambda: rig["c"].items == [*values("v", 5), "x"])


def test_a_snapshot_of_a_later_release_stops_a_follower_which_does_not_ask_for_another(new_rig, monkeypatch):
    with monkeypatch.context() as later_release:
        rig = c_behind_a_snapshot(new_rig)
        rig.commit("a", "x")
        later_release.setattr(snapshot_file, "FORMAT", 2)
        rig.compact("a")
    rig.heal()

    with raises_code("format_too_new", "format 2"):
        rig.run()
    assert not any(isinstance(message, Unreadable) for _, message in rig.sent)


def test_a_stale_snapshot_rolls_nothing_back(new_rig):
    rig = c_behind_a_snapshot(new_rig)
    rig.commit("a", "newer")
    rig.heal()
    rig.run()
    assert "newer" in rig["c"].items
    rig.hold("ac")
    rig.queues["ac"].clear()
    adopted = []
    rig["c"].machine.adopt = lambda state, index: adopted.append(index)

    rig.deliver("ac", Append(rig.latest_term(), 1, 1000, 1, [], 0, from_start=True))
    for _ in range(20):
        rig.run(0.005)
        for chunk in [message for message in rig.queues["ac"] if isinstance(message, Chunk)]:
            rig.deliver("ac", chunk)
        rig.queues["ac"].clear()

    assert len(chunks_sent(rig)) == 4
    assert adopted == []


def test_a_repeated_chunk_does_not_spoil_a_transfer(new_rig):
    rig = c_behind_a_snapshot(new_rig, chunk_bytes=32)

    def repeat_the_first(link, message):
        if isinstance(message, Chunk) and message.offset == 64:
            rig.deliver(link, chunks_sent(rig)[0])

    rig.on_send = repeat_the_first
    rig.heal()
    rig.run()

    assert rig["c"].items == values("v", 5)
    assert [chunk.offset for chunk in chunks_sent(rig)].count(32) == 1


def test_a_leader_waits_to_be_asked_for_each_chunk(new_rig):
    rig = c_behind_a_snapshot(new_rig, chunk_bytes=32)
    rig.heal()
    assert rig.run(1, lambda: chunks_sent(rig))
    rig.hold("ac")
    rig.sent.clear()

    rig.run(1)

    assert sum(len(msgspec.msgpack.encode(message)) for link, message in rig.sent if link == "ac") < 1000


def test_a_leader_keeps_its_snapshot_while_a_slow_follower_fetches_it(new_rig):
    rig = c_behind_a_snapshot(new_rig, chunk_bytes=2, compaction_bytes=2000)
    rig.heal()
    assert rig.run(1, lambda: chunks_sent(rig))

    rig.commit("a", *values("w", 20))
    assert rig.run(5, lambda: rig["c"].items == rig["a"].items)

    assert len({chunk.index for chunk in chunks_sent(rig)}) == 1


def test_a_follower_that_has_fetched_a_snapshot_may_catch_up_from_the_disk_before_the_leader_takes_another(new_rig):
    sizes = {"compaction_bytes": 2000, "resident_bytes": 500, "window_bytes": 200, "message_bytes": 200}
    rig = c_behind_a_snapshot(new_rig, chunk_bytes=2, **sizes)
    rig.heal()
    assert rig.run(1, lambda: chunks_sent(rig))

    rig.commit("a", *values("w", 20))
    assert rig.run(5, lambda: rig["c"].items == rig["a"].items)

    (fetched,) = {chunk.index for chunk in chunks_sent(rig)}
    assert rig.run(1, lambda: rig.disks["a"].head.snapshot.index > fetched)


def test_the_log_stays_bounded_while_a_follower_is_away(new_rig):
    rig = new_rig(compaction_bytes=2000)
    rig.crash("c")

    rig.commit("a", *values("v", 200))

    assert len(rig.disks["a"].entries) < 15
    assert len(rig["a"].engine._log.entries) < 30
    assert len(rig.disks["a"].snapshots) == 1


def test_the_engine_neither_forks_nor_starts_a_thread(new_rig, monkeypatch):
    monkeypatch.delattr(os, "fork")
    threads = threading.active_count()

    rig = c_behind_a_snapshot(new_rig)

    assert rig.disks["a"].head.snapshot.index > 1
    assert threading.active_count() <= threads


def test_old_commands_leave_memory_and_a_follower_that_is_behind_gets_them_from_the_disk(new_rig):
    rig, written = new_rig(resident_bytes=3000), values("x" * 1000, 30)
    rig.crash("c")
    rig.commit("a", *written)
    assert 2000 < sum(len(entry[0]) for entry in rig["a"].engine._log.entries) < 3000

    rig.start("c")

    assert rig.run(5, lambda: rig["c"].items == rig["a"].items)
    assert rig.disks["c"].head.snapshot.index == 1


def test_a_follower_gets_a_snapshot_for_commands_that_are_neither_in_memory_nor_on_disk(new_rig):
    rig = new_rig(resident_bytes=0)
    rig.commit("a", "first")
    rig.hold("ac")
    rig.commit("a", *values("held", 3))
    rig["a"].loop.create_task(rig["a"].engine._compactor.compact())
    rig.run()
    rig.queues["ac"].clear()

    rig.release("ac")

    assert rig.run(5, lambda: rig["c"].items == rig["a"].items)

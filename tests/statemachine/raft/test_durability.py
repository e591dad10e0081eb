"""Nothing is acknowledged, voted or counted before it is on disk, and what is on disk stays there."""

import pytest

from statemachine.kernel.errors import OutcomeUnknown, StorageError
from statemachine.raft.messages import Appended, RequestVote, Vote


def test_a_follower_acknowledges_only_what_is_on_its_disk(new_rig):
    rig, claims = new_rig(), []

    def compare(link, message):
        if isinstance(message, Appended) and message.accepted:
            claims.append(message.index <= rig.disks[link[0]].head.last_index)

    rig.on_send = compare
    rig.commit("a", "x", "y")

    assert claims and all(claims)


def test_a_term_and_a_vote_are_on_disk_before_anyone_hears_of_them(new_rig):
    rig, heard = new_rig(leader=None), []

    def note(link, message):
        if isinstance(message, RequestVote | Vote):
            head = rig.disks[link[0]].head
            heard.append((head.term == message.term, head.vote))

    rig.on_send = note
    rig.elect("a")

    assert heard == [(True, "a")] * 4


def test_a_leader_counts_itself_only_once_it_has_synced(new_rig):
    rig, commit_while_saving = new_rig("a"), []
    before = rig["a"].engine.commit
    rig["a"].storage.before_sync = lambda: commit_while_saving.append(rig["a"].engine.commit)

    rig.commit("a", "x")

    assert commit_while_saving == [before]


def test_a_restarted_node_does_not_vote_twice_in_a_term(new_rig):
    rig = new_rig(leader=None)
    rig.partition("ab")
    rig.hold("ab")
    rig.campaign("a")
    rig.run()
    rig.deliver("ab", rig.queues["ab"].popleft())
    assert rig.run(1, lambda: rig.leaders() == "a")

    rig.partition("bc")
    rig.restart("b")
    rig.campaign("c")
    rig.run()

    assert rig["c"].engine.term == rig["a"].engine.term
    assert rig.leaders() == "a"


@pytest.mark.parametrize("step", ["write_draft", "publish_draft", "save", "prune_snapshots", None])
def test_power_lost_at_any_step_of_a_compaction_loses_no_acknowledged_write(new_rig, step):
    rig = new_rig()
    rig.commit("a", "p", "q")
    rig.partition("ab")
    rig.write("a", "x")
    assert rig.run(1, lambda: "x" in rig.acknowledged) and "x" not in rig["b"].items
    rig.partition()
    storage = rig["b"].storage
    if step:
        setattr(storage, step, lambda *_: setattr(storage, "powered", False))

    rig.compact("b")
    storage.prune_snapshots(rig["b"].engine._log.snapshot.index)
    rig.restart("b")

    assert rig.fail_over("a") == []


def test_a_compacted_cluster_comes_back_whole(new_rig):
    rig = new_rig(compaction_bytes=1000)
    rig.commit("a", *"0123456789")
    assert all(disk.head.snapshot.index > 1 for disk in rig.disks.values())

    rig.restart(*"abc")
    rig.elect("b")

    assert rig["b"].items == rig["c"].items == list("0123456789")


def test_a_node_whose_disk_fails_stops_and_says_nothing_more(new_rig):
    rig = new_rig("ab")

    def fail():
        raise StorageError("the disk is full")

    rig["b"].storage.before_sync = fail
    rig.sent.clear()
    rig.write("a", "x")

    with pytest.raises(StorageError, match="full"):
        rig.run()
    assert [message for link, message in rig.sent if link == "ba"] == []
    assert rig.acknowledged == []


def test_a_write_in_flight_when_its_leader_is_deposed_is_reported_as_unknown(new_rig):
    rig = new_rig()
    rig.hold("ba", "ca")
    rig.write("a", "x")
    rig.run()
    rig.queues["ba"].clear()
    rig.queues["ca"].clear()

    rig.elect("b")
    rig.heal()
    rig.run()

    assert isinstance(rig.results["x"].exception(), OutcomeUnknown)
    assert rig["a"].items == ["x"]


def test_a_caller_that_raises_or_gives_up_does_not_make_its_entry_apply_twice(new_rig):
    rig = new_rig()
    rig.write("a", "x", "y")
    rig.results["x"].add_done_callback(lambda _: 1 / 0)
    rig.results["y"].cancel()

    with pytest.raises(ZeroDivisionError):
        rig.run()
    rig.run()

    assert rig["a"].items == rig["b"].items == ["x", "y"]


def test_entries_that_arrive_together_share_one_sync(new_rig):
    rig, saves = new_rig(), []
    rig["b"].storage.after_sync = lambda: saves.append(None)

    rig.write("a", "x", "y", "z")
    rig.run()

    assert rig["b"].items == ["x", "y", "z"]
    assert len(saves) == 1

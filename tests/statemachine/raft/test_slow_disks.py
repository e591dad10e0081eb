"""A slow or full disk holds up only what must be on it. Nothing is promised before it is."""

import pytest

from statemachine.raft.messages import Appended, RequestVote, Vote
from tests.statemachine.raft.rig import values

SLOW = 2.0


def read(rig, name):
    return rig[name].loop.call(rig[name].engine.read_index)


def test_a_leader_with_a_slow_disk_commits_through_its_followers_and_keeps_its_term(new_rig):
    rig = new_rig(automatic=True)
    term, rig["a"].storage.delay = rig["a"].engine.term, SLOW

    rig.commit("a", "x", "y")

    assert rig.disks["a"].head.last_index < rig["a"].engine.commit == rig.disks["b"].head.last_index
    assert rig.run(0.1, read(rig, "a").done)
    rig.run(3 * SLOW)
    assert (rig.leaders(), rig.latest_term()) == ("a", term)


@pytest.mark.parametrize("slow", ["a", "b"])
def test_a_write_waits_for_a_slow_disk_that_the_quorum_needs_and_reads_do_not(new_rig, slow):
    rig = new_rig("ab", automatic=True)
    rig[slow].storage.delay = SLOW

    rig.write("a", "x")
    rig.run(0.9 * SLOW)

    assert rig.acknowledged == []
    assert rig.run(0.01, read(rig, "a").done)
    assert rig.run(0.1 * SLOW + 0.01, lambda: rig.acknowledged)
    assert rig.leaders() == "a"


def test_a_follower_with_a_slow_disk_applies_what_has_committed_and_acknowledges_only_what_it_has_synced(new_rig):
    rig, claims = new_rig(), []
    rig["b"].storage.delay = SLOW

    def compare(link, message):
        if link == "ba" and isinstance(message, Appended):
            claims.append(message.index <= rig.disks["b"].head.last_index)

    rig.on_send = compare
    rig.commit("a", "x", "y")

    assert rig["b"].items == ["x", "y"]
    assert claims and all(claims)


def test_entries_that_are_replaced_during_their_save_are_not_taken_as_synced(new_rig):
    rig = new_rig("abcde")
    rig.partition("ab", "cde")
    rig.elect("c")
    rig["b"].storage.delay = SLOW
    rig.partition("bc")
    rig.run(2 * SLOW + 0.3)
    rig.write("c", "old")
    rig.run(0.1)
    rig.partition("ade")
    rig.elect("d")
    rig.partition("bd")

    def compare(link, message):
        if link == "bd" and isinstance(message, Appended) and message.accepted:
            assert rig.disks["b"].holds(message.index, rig["d"].engine.term_at(message.index))

    rig.on_send = compare

    assert rig.run(4 * SLOW, lambda: rig["d"].engine.responsive().get("b") == rig["d"].engine.commit)


def test_managers_whose_disks_are_all_slow_elect_a_leader_and_tell_of_no_vote_before_it_is_synced(new_rig):
    rig, heard = new_rig(leader=None, automatic=True), []
    for name in "abc":
        rig[name].storage.delay = SLOW

    def note(link, message):
        if isinstance(message, RequestVote | Vote):
            heard.append(rig.disks[link[0]].head.term == message.term)

    rig.on_send = note

    assert rig.run(30 * SLOW, lambda: any(node.engine.leading for node in rig.nodes.values()))
    assert heard and all(heard)


def test_a_follower_whose_disk_hangs_takes_only_so_many_entries(new_rig):
    rig = new_rig(unsaved_bytes=2000, window_bytes=1000)
    rig["b"].storage.delay = 1e6

    rig.commit("a", *values("x", 40))

    assert 10 <= len(rig["b"].items) <= 20


def test_a_leader_whose_disk_hangs_appends_only_so_many_entries(new_rig):
    rig = new_rig(unsaved_bytes=2000)
    rig["a"].storage.delay = 1e6

    rig.commit("a", *values("x", 10))

    assert not rig["a"].engine.has_room


def test_the_former_snapshot_is_kept_until_the_slow_log_names_the_new_one(new_rig):
    rig = new_rig(compaction_bytes=1000)
    rig["b"].storage.delay = SLOW
    rig.commit("a", *"0123456789")
    assert len(rig.disks["b"].snapshots) == 2

    rig.restart("b")

    assert rig.run(1, lambda: rig["b"].items == list("0123456789"))


def test_a_node_with_a_full_disk_promises_nothing_says_so_and_goes_on_when_there_is_room(new_rig):
    rig = new_rig("ab")
    rig["b"].storage.is_full = True

    rig.write("a", "x")
    rig.run(5)

    assert rig.acknowledged == []
    assert "full" in rig["b"].engine.disk_problem()
    rig["b"].storage.is_full = False
    assert rig.run(1, lambda: rig.acknowledged)
    assert rig["b"].engine.disk_problem() is None


def test_a_snapshot_that_does_not_fit_is_written_when_there_is_room(new_rig):
    rig = new_rig(compaction_bytes=1000)
    first, rig["b"].storage.is_full = rig.disks["b"].head.snapshot, True
    rig.commit("a", *"0123456789")

    rig["b"].storage.is_full = False

    assert rig.run(10, lambda: rig.disks["b"].head.snapshot != first)


def test_a_backlog_is_saved_in_bounded_parts(new_rig):
    rig, lengths = new_rig(window_bytes=1000), []
    storage, first = rig["b"].storage, rig.disks["b"].head.last_index
    storage.is_full = True
    rig.commit("a", *values("x", 20))
    storage.after_sync = lambda: lengths.append(rig.disks["b"].head.last_index - first)

    storage.is_full = False
    rig.run()

    assert lengths == [4, 8, 12, 16, 20]

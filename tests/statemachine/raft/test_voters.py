"""The voters change one at a time, and every node finds the same ones in its log."""

from statemachine.kernel.errors import Conflict
from statemachine.raft.messages import Appended, RequestVote, Vote


def test_a_second_change_is_refused_until_the_first_has_committed(new_rig):
    rig = new_rig()
    rig.partition("bc")

    rig.change("a", "ac")
    second = rig.change("a", "a")

    assert isinstance(second.exception(), Conflict)
    assert rig.voters("a") == "ac"


def test_two_voters_cannot_change_at_once_and_a_leader_cannot_drop_itself(new_rig):
    rig = new_rig()

    assert isinstance(rig.change("a", "a").exception(), Conflict)
    assert isinstance(rig.change("a", "bc").exception(), Conflict)


def test_a_restart_forgets_no_change(new_rig):
    rig = new_rig("a")
    rig.start("b", "c")
    rig.change("a", "ab").result()
    rig.change("a", "abc").result()
    rig.partition("bc")

    rig.restart("a")
    rig.campaign("a")
    rig.run()

    assert rig.voters("a") == "abc"
    assert "a" not in rig.leaders()


def test_a_change_that_is_rolled_back_does_not_come_back_from_a_snapshot(new_rig):
    rig = new_rig()
    rig.commit("a", "x")
    rig.partition("bc")
    rig.change("a", "abcd")
    rig.compact("a")
    rig.elect("b")

    rig.heal()
    rig.run()
    assert rig.voters("a") == "abc"

    rig.restart("a")
    assert rig.voters("a") == "abc"


def test_applying_an_earlier_change_does_not_undo_a_later_one(new_rig):
    rig = new_rig()
    rig.start("d")
    rig.partition("abd")
    rig.change("a", "abcd").result()
    rig.partition()
    rig.change("a", "abc")

    rig.hold("ca")
    rig.partition("ac")
    rig.run()

    assert rig["c"].machine.index == rig.disks["c"].head.last_index - 1
    assert rig.voters("c") == "abc"


def test_a_leader_that_loses_power_while_it_drops_a_voter_can_be_elected_again(new_rig):
    rig = new_rig("ab", automatic=True)
    storage = rig["a"].storage
    storage.before_sync = lambda: setattr(storage, "powered", False)
    rig.change("a", "a")

    rig.restart("a")

    assert rig.run(10, lambda: rig["a"].engine.leading)


def drop_the_last_voter_and_tell_only_it(rig, voters):
    rig.hold(*(f"a{other}" for other in voters[1:-1]))
    rig.change("a", voters[:-1])
    assert [rig.voters(name) == voters for name in voters[1:]] == [True] * (len(voters) - 2) + [False]
    rig.crash("a")


def test_a_dropped_voter_that_alone_knows_of_it_does_not_block_the_election(new_rig):
    rig, leaders = new_rig("abcd", automatic=True), set()
    drop_the_last_voter_and_tell_only_it(rig, "abcd")

    def note_leaders():
        leaders.update(name for name in "bcd" if rig[name].engine.leading)
        return leaders

    assert rig.run(10, note_leaders)

    (leader,) = leaders
    assert leader != "d"
    rig.commit(leader, "x")
    assert rig.voters("b") == rig.voters("c") == "abc"


def test_a_dropped_voter_does_not_count_its_own_vote(new_rig):
    rig = new_rig("abcde")
    drop_the_last_voter_and_tell_only_it(rig, "abcde")
    rig.partition("bce")

    rig.campaign("e")
    rig.run()

    assert any(link == "be" and isinstance(message, Vote) for link, message in rig.sent)
    assert rig.leaders() == ""


def test_a_dropped_voter_that_leads_does_not_count_its_own_log_and_steps_down_without_a_quorum(new_rig):
    rig = new_rig("abcde", election_timeout=5)
    drop_the_last_voter_and_tell_only_it(rig, "abcde")
    commit = rig["e"].engine.commit
    rig.on_send = lambda link, message: rig.hold("de") if link == "de" and isinstance(message, Appended) else None

    rig.campaign("e")
    rig.run()

    assert (rig.leaders(), rig["e"].engine.commit) == ("e", commit)
    assert rig.run(2 * rig.settings.quorum_timeout, lambda: "e" not in rig.leaders())


def test_a_dropped_voter_that_knows_the_change_has_committed_never_stands(new_rig):
    rig = new_rig()
    rig.change("a", "ab").result()
    rig.run()

    rig.campaign("c")
    rig.run()

    assert not any(link[0] == "c" and isinstance(message, RequestVote) for link, message in rig.sent)


def test_a_learner_gets_the_log_and_its_death_stops_nothing(new_rig):
    rig = new_rig("a")
    rig.start("b")
    rig.commit("a", "x")
    assert rig["b"].items == ["x"]

    rig.crash("b")

    rig.commit("a", "y")


def test_a_learner_counts_toward_no_quorum(new_rig):
    rig = new_rig(election_timeout=5)
    rig.start("d", "e")
    rig.run()
    rig.partition("ade")

    rig.write("a", "x")
    rig.run()

    assert rig.disks["d"].head.last_index == rig.disks["a"].head.last_index
    assert rig.acknowledged == []
    assert rig.run(2 * rig.settings.quorum_timeout, lambda: "a" not in rig.leaders())


def test_a_learner_never_stands(new_rig):
    rig = new_rig()
    rig.start("d")
    rig.run()

    rig.campaign("d")
    rig.run()

    assert not any(link[0] == "d" and isinstance(message, RequestVote) for link, message in rig.sent)
    assert rig.leaders() == "a"


def test_a_late_answer_from_a_removed_voter_is_harmless(new_rig):
    rig = new_rig()
    rig.hold("ca")
    rig.commit("a", "x")
    rig.change("a", "ab").result()

    rig.release("ca")
    rig.crash("c")

    rig.commit("a", "y")


def test_a_node_that_missed_a_promotion_follows_the_promoted_leader(new_rig):
    rig = new_rig()
    rig.start("d")
    rig.partition("abd")
    rig.change("a", "abcd").result()
    rig.elect("d")

    rig.partition("bcd")
    rig.commit("d", "x")

    assert rig["c"].items == ["x"]

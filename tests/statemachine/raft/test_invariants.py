"""What can never happen in a correct cluster stops a node, instead of spreading."""

import pytest

from statemachine.raft.messages import Append
from statemachine.raft.storage.interface import REGULAR
from tests.errors import raises_code


@pytest.mark.parametrize("where", ["entry", "previous"])
def test_a_follower_stops_at_an_append_that_contradicts_a_committed_entry(new_rig, where):
    rig = new_rig()
    rig.commit("a", "x")
    engine = rig["b"].engine
    term, index = engine.term + 1, engine.commit
    previous = (index - 1, engine.term) if where == "entry" else (index, term)
    rig.sent.clear()

    rig.deliver("cb", Append(term, 1, *previous, [(REGULAR + b"y", previous[0] + 1, term)], index + 1))

    with raises_code("committed_entry_conflict", "leader c", f"index {index}"):
        rig.run()
    assert [message for link, message in rig.sent if link == "bc"] == []
    assert rig["b"].items == ["x"]


def test_a_leader_stops_if_another_claims_its_term(new_rig):
    rig = new_rig()
    engine = rig["a"].engine

    rig.deliver("ba", Append(engine.term, 1, engine.commit, engine.term, [], 0))

    with raises_code("two_leaders", "manager b", f"term {engine.term}"):
        rig.run()


def test_the_log_refuses_an_index_outside_it_a_gap_and_the_loss_of_a_committed_entry(new_rig):
    rig = new_rig()
    rig.commit("a", "x")
    log = rig["a"].engine._log

    for wrong in (
        lambda: log.at(log.first_index - 1),
        lambda: log.at(log.last_index + 1),
        lambda: log.append((REGULAR, log.last_index + 2, log.term)),
        lambda: log.truncate(log.commit),
    ):
        with pytest.raises(IndexError):
            wrong()


@pytest.mark.timeout(20)
def test_a_follower_cannot_append_a_command(new_rig):
    follower = new_rig()["b"]

    with pytest.raises(RuntimeError, match="only a leader"):
        follower.loop.call(follower.engine._core.append, REGULAR + b"x")

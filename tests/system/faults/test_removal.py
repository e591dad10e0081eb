"""`raftctl node rm`."""

import pytest

from tests.system.faults.checks import assert_agreement, get, put
from tests.system.harness import eventually

pytestmark = pytest.mark.thorough


@pytest.fixture
def managers(trio):
    """The leader, then its followers. Whoever was removed is replaced for the next test."""
    trio.nodes[:] = [node for node in trio.nodes if node.is_running]
    trio.form(3 - len(trio.nodes))
    return trio.leader(), *trio.followers()


def assert_told_and_stopped(node):
    eventually(lambda: not node.is_running)
    assert "removed" in node.run("start", code=1).stderr


def assert_carry_on(first, second):
    put(first, "written through", first.name)
    assert get(second, "written through") == first.name.encode()
    assert_agreement(first, second)


def test_a_removed_follower_is_told_stops_and_cannot_start(managers):
    leader, follower, removed = managers

    follower.run("node", "rm", removed.name)

    assert_told_and_stopped(removed)
    assert_carry_on(leader, follower)


def test_a_removed_leader_hands_over_and_stops(managers):
    leader, first, second = managers

    first.run("node", "rm", leader.name)

    assert_told_and_stopped(leader)
    assert_carry_on(first, second)


def test_a_node_can_be_removed_by_a_command_typed_on_it(managers):
    leader, follower, removed = managers

    removed.run("node", "rm", removed.name)

    assert_told_and_stopped(removed)
    assert_carry_on(leader, follower)


def test_with_one_manager_dead_only_that_one_can_be_removed(managers):
    leader, live, dead = managers
    dead.kill()

    refusal = leader.run("node", "rm", live.name, code=1).stderr
    assert "would leave 2 managers, whose quorum is 2, but only 1 of them answer" in refusal

    leader.run("node", "rm", dead.name)
    assert_carry_on(leader, live)

    dead.run("start", code=None)  # It may be serving before it hears of its removal.
    eventually(lambda: "removed" in dead.run("status", code=1).stdout)
    assert_carry_on(live, leader)

import pytest

from statemachine.model.cluster import join, nodes, roles
from statemachine.model.cluster.nodes import MANAGER, RUNNER
from tests.errors import raises_code
from tests.statemachine.model.world import join_request


def demote(world, node_id):
    world.call(roles.begin_demotion, node_id)
    world.call(roles.finish_demotion, node_id)


def test_a_change_of_role_keeps_the_record_and_its_tasks(world):
    world.join("b", RUNNER)
    world.start(constraints=(("node", "b"),))
    running = world.running()

    world.call(roles.promote, "b")
    assert world.node("b").role == MANAGER
    demote(world, "b")
    world.settle()

    assert (world.node("b").role, world.node("b").state) == (RUNNER, "ready")
    assert world.running() == running != []


def test_a_manager_that_was_demoted_never_votes_under_an_earlier_id(world):
    world.join("b")
    voters = [world.node("b").voter]

    for _ in range(2):
        demote(world, "b")
        world.call(roles.promote, "b")
        voters.append(world.node("b").voter)

    assert [nodes.is_outdated(world.view, voter) for voter in voters] == [True, True, False]
    assert {nodes.id_of(voter) for voter in voters} == {"b"}


def test_a_late_proposal_to_finish_a_demotion_does_not_undo_a_promotion(world):
    world.join("b")
    demote(world, "b")
    world.call(roles.promote, "b")

    world.call(roles.finish_demotion, "b")

    assert (world.node("b").role, world.node("b").tenure) == (MANAGER, 1)


def test_asking_for_the_role_that_a_node_has_changes_nothing(world):
    world.join("r", RUNNER)

    for command, node_id in [(roles.promote, "a"), (roles.begin_demotion, "r")]:
        world.call(command, node_id)
        assert world.changes == []


def test_only_a_node_that_is_up_can_be_promoted(world):
    world.join("r", RUNNER)
    world.silence("r")

    with raises_code("node_not_ready", "r is down"):
        world.call(roles.promote, "r")


@pytest.mark.parametrize(("begun", "message"), [(roles.begin_removal, "removed"), (roles.begin_demotion, "demoted")])
def test_a_node_that_is_giving_up_its_vote_cannot_be_promoted(world, begun, message):
    world.join("b")
    world.call(begun, "b")

    with raises_code("node_leaving", message):
        world.call(roles.promote, "b")


@pytest.mark.parametrize("command", [roles.begin_removal, roles.begin_demotion], ids=lambda command: command.name)
def test_the_last_manager_that_is_staying_keeps_its_vote(world, command):
    world.join("r", RUNNER)
    world.join("b")
    world.call(roles.begin_demotion, "b")

    with raises_code("last_manager", "a is"):
        world.call(command, "a")


def test_an_embedded_replica_cannot_be_demoted(world):
    world.call(join.enrol, world.invite(), join_request("b", embedded=True))

    with raises_code("node_embedded"):
        world.call(roles.begin_demotion, "b")


def test_a_demoted_managers_commands_no_longer_hold_back_an_upgrade(world):
    world.join("b")
    world.call(nodes.declare, "b", nodes.CommandSet(()))

    demote(world, "b")
    world.call(nodes.declare, "b", nodes.CommandSet(()))

    assert world.view.get(nodes.command_sets, "b") is None

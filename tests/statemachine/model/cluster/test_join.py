import pytest
from msgspec.structs import replace

from statemachine import Denied, Invalid
from statemachine.kernel.transaction import SECOND
from statemachine.model.cluster import nodes, roles
from statemachine.model.cluster.join import MAX_CODE_TTL, collect, enrol, invite, refund
from statemachine.model.cluster.nodes import NodeState
from tests.errors import raises_code
from tests.statemachine.model.world import join_request


def test_a_code_lets_in_as_many_nodes_as_it_has_uses(world):
    code = world.invite(uses=2)

    assert [world.call(enrol, code, join_request(node_id)).state for node_id in "bc"] == [NodeState.JOINING] * 2
    with raises_code("join_code_used"):
        world.call(enrol, code, join_request("d"))


def test_an_expired_code_says_when_it_expired_until_it_is_forgotten_a_day_later(world):
    code = world.invite(ttl=60)

    stages = [
        (60, "join_code_expired", "1 second"),
        (720, "join_code_expired", "12 minutes"),
        (86400, "join_code_unknown", "raftctl invite"),
    ]
    for wait, error, detail in stages:
        world.pass_time(wait)
        world.call(collect, (code,))
        with raises_code(error, detail):
            world.call(enrol, code, join_request("b"))


def test_a_joiner_whose_answer_was_lost_may_ask_again_with_its_used_code(world):
    code = world.invite()

    assert world.call(enrol, code, join_request("b")) == world.call(enrol, code, join_request("b"))


def test_asking_again_does_not_take_another_nodes_address(world):
    code = world.invite()
    world.call(enrol, code, join_request("b"))

    with raises_code("node_clash", "node a"):
        world.call(enrol, code, replace(join_request("b"), address=world.node("a").address))


def test_another_key_cannot_take_over_a_joiners_id(world):
    code = world.invite()
    world.call(enrol, code, join_request("b"))

    with pytest.raises(Denied):
        world.call(enrol, code, replace(join_request("b"), key="another"))


def test_a_member_cannot_join_twice(world):
    with raises_code("already_joined", "as a"):
        world.call(enrol, world.invite(), join_request("a"))


def test_a_removed_node_cannot_return(world):
    world.join("b")

    for step in (roles.begin_removal, roles.finish_removal):
        world.call(step, "b")
        with raises_code("node_removed"):
            world.call(enrol, world.invite(), join_request("b"))


def test_a_default_name_is_made_unique(world):
    assert [world.call(enrol, world.invite(), join_request(node_id, "a")).name for node_id in "bc"] == ["a-2", "a-3"]


@pytest.mark.parametrize(
    ("joiner", "error", "message"),
    [
        (join_request("b", "a", name_is_fixed=True), "node_clash", "name a"),
        (replace(join_request("b"), address=join_request("a").address), "node_clash", "raftctl node rm a"),
        (join_request("b", "two words"), "invalid", "two words"),
    ],
)
def test_a_refused_join_does_not_use_up_the_code(world, joiner, error, message):
    code = world.invite()

    with raises_code(error, message):
        world.call(enrol, code, joiner)

    assert world.call(enrol, code, join_request("b")).name == "b"


@pytest.mark.parametrize(
    ("role", "ttl", "uses"),
    [("king", SECOND, 1), ("manager", SECOND - 1, 1), ("manager", MAX_CODE_TTL + 1, 1), ("manager", SECOND, 0)],
)
def test_a_code_needs_a_role_a_sane_ttl_and_a_use(world, role, ttl, uses):
    with pytest.raises(Invalid):
        world.call(invite, "code", role, ttl, uses)


def test_the_code_decides_the_role(world):
    assert world.call(enrol, world.invite(role=nodes.RUNNER), join_request("r")).role == nodes.RUNNER
    assert [manager.id for manager in nodes.managers(world.view)] == ["a"]


def test_a_runners_code_does_not_let_in_a_replica(world):
    with raises_code("wrong_role"):
        world.call(enrol, world.invite(role=nodes.RUNNER), join_request("b", embedded=True))


def test_a_joiner_that_never_came_up_gives_its_use_back_once_and_only_as_it_leaves(world):
    code = world.invite()
    world.call(enrol, code, join_request("b"))
    world.call(refund, "b")
    with raises_code("join_code_used"):
        world.call(enrol, code, join_request("c"))

    world.call(roles.begin_removal, "b")
    world.call(refund, "b")
    world.call(refund, "b")

    assert world.call(enrol, code, join_request("c")).name == "c"
    with raises_code("join_code_used"):
        world.call(enrol, code, join_request("d"))


def test_a_node_that_has_registered_has_spent_its_code_for_good(world):
    code = world.invite()
    world.call(enrol, code, join_request("b"))
    world.register("b")

    with raises_code("already_joined"):
        world.call(enrol, code, join_request("b"))
    world.call(roles.begin_removal, "b")
    world.call(refund, "b")
    with raises_code("join_code_used"):
        world.call(enrol, code, join_request("c"))


def test_a_runners_address_passes_to_another_machine_once_it_is_down(world):
    world.join("r", nodes.RUNNER)
    heir = replace(join_request("heir"), address=world.node("r").address)
    with raises_code("node_clash", "node r"):
        world.call(enrol, world.invite(), heir)

    world.silence("r")

    assert world.call(enrol, world.invite(), heir).address == world.node("r").address


@pytest.mark.parametrize(("role", "name"), [(nodes.MANAGER, "heir"), (nodes.RUNNER, "old")])
def test_neither_a_down_managers_address_nor_a_wiped_runners_gets_a_second_record(world, role, name):
    world.join("old", role)
    world.silence("old")

    with raises_code("node_clash", "raftctl node rm old"):
        world.call(enrol, world.invite(), replace(join_request("heir", name), address=world.node("old").address))


@pytest.mark.parametrize("node_id", ["", "a.1", "s-of-a-client", "x" * 65])
def test_a_joiner_cannot_pick_an_id_that_could_be_a_voters_or_a_sessions(world, node_id):
    with pytest.raises(Invalid, match="node's ID"):
        world.call(enrol, world.invite(), replace(join_request("b"), id=node_id))

from statemachine.model.cluster import gateways, heartbeats, nodes
from statemachine.model.cluster.heartbeats import NodeDescription
from statemachine.model.cluster.nodes import RUNNER, NodeState
from tests.errors import raises_code
from tests.statemachine.model.world import CORE, NODE_TTL
from transports.address import Address

MOVED = NodeDescription(Address("elsewhere.test", 7445), "2.0", CORE)


def test_a_restart_is_the_same_record_with_the_new_address_and_version(world):
    world.call(heartbeats.register, "a", "a", MOVED, None)

    assert [(node.id, node.address, node.version) for node in world.view.values(nodes.nodes)] == [
        ("a", MOVED.address, "2.0")
    ]
    assert world.events("node")[-1] == "a registered: version 2.0, reached at elsewhere.test:7445"


def test_a_node_that_was_not_reached_is_given_no_work_until_it_is(world):
    world.call(heartbeats.register, "a", "a", MOVED, "connection refused")
    world.wait(NODE_TTL - 1, renewing="a")
    world.start()
    assert (world.node("a").state, world.node("a").error) == (NodeState.JOINING, "connection refused")
    assert world.running() == []

    world.call(heartbeats.register, "a", "a", MOVED, None)
    world.settle()

    assert (world.node("a").error, len(world.running())) == (None, 1)


def test_registering_again_with_no_change_adds_no_event(world):
    before = world.events("node")

    world.register("a")

    assert world.events("node") == before


def test_a_node_that_has_not_joined_cannot_register(world):
    with raises_code("node_not_in_cluster"):
        world.register("stranger")


def test_one_renewal_serves_many_nodes_and_names_those_that_must_register_again(world):
    for node_id in ("up", "stopped", "down"):
        world.join(node_id, RUNNER)
    world.silence("down")
    world.call(heartbeats.stop, "stopped")
    world.pass_time(NODE_TTL - 1)

    assert world.call(heartbeats.renew, ("a", "stopped", "up", "down", "unknown")) == ("stopped", "down", "unknown")

    world.wait(NODE_TTL - 1)
    assert world.node("a").state is world.node("up").state is NodeState.READY


def test_a_runner_gives_up_its_assignment_when_it_stops_or_falls_silent(world):
    world.join("stopping", RUNNER)
    world.join("silent", RUNNER)
    assert gateways.load_of(world.view, "a") == 2

    world.call(heartbeats.stop, "stopping")
    assert gateways.load_of(world.view, "a") == 1
    world.silence("silent")
    assert gateways.load_of(world.view, "a") == 0


def test_a_runner_whose_link_outlived_its_session_counts_at_its_gateway_again(world):
    world.join("r", RUNNER)
    world.silence("r")

    world.register("r")

    assert world.view.get(gateways.assignments, "r").gateway == "a"

import pytest

from statemachine import Conflict, Invalid, TooLarge
from statemachine.kernel.transaction import SECOND, roll_back
from statemachine.model.cluster import config, heartbeats, nodes
from statemachine.model.cluster.nodes import NodeState
from statemachine.model.kv import sessions, store as kv
from tests.errors import raises_code
from tests.statemachine.model.world import NODE_TTL, World

MIB = 2**20


def values(world):
    return {each.name: each.value for each in config.listing(world.view)}


def test_a_change_is_listed_and_recorded_once(world):
    assert [world.call(config.change, "node-ttl", 30) for _ in range(2)] == [True, False]

    assert values(world) == {"node-ttl": 30, "quota": 512 * MIB, "history": 64 * MIB, "operators-on-managers": False}
    assert len([event for event in world.events("node") if "node-ttl" in event]) == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [("ttl", 10), ("node-ttl", 0.5), ("node-ttl", 301), ("quota", MIB - 1), ("quota", MIB + 0.5)]
    + [(name, float(value)) for name in config.SETTINGS for value in ("nan", "inf", "-1")],
)
def test_a_bad_name_or_value_changes_nothing(world, name, value):
    before = world.state.digest

    with pytest.raises(Invalid):
        world.call(config.change, name, value)

    assert world.state.digest == before


def test_settings_stay_until_every_manager_is_upgraded():
    with raises_code("managers_outdated"):
        World(upgraded=False).call(config.change, "node-ttl", 30)


def test_the_quota_is_rolled_back_with_its_transaction(world):
    before, tx = world.state.digest, world.transaction()
    config.change(tx, "quota", MIB)

    roll_back(tx)

    assert world.state.digest == before


def test_a_full_cluster_can_have_its_quota_raised_but_not_lowered(world):
    for key in "ab":
        world.call(kv.put, key, bytes(MIB))
    with pytest.raises(Conflict, match=str(world.state.size)):
        world.call(config.change, "quota", 2 * MIB)
    world.state.quota = MIB
    with pytest.raises(TooLarge, match="config set quota"):
        world.call(kv.put, "c", b"")

    world.call(config.change, "quota", 2 * MIB)
    world.call(config.change, "quota", 3 * MIB)

    world.call(kv.put, "c", b"")


@pytest.mark.parametrize("ttl", [1, 60])
def test_nodes_learn_a_new_ttl_a_few_at_a_time_and_none_is_called_down(world, ttl):
    for number in range(9):
        world.join(f"r{number}", role=nodes.RUNNER)
    unaware = {node.id for node in world.view.values(nodes.nodes)}
    world.call(config.change, "node-ttl", ttl)

    while unaware:
        asked = world.call(heartbeats.renew, tuple(sorted(unaware)))
        assert 0 < len(asked) <= 2
        deadlines = {each: world.view.get(sessions.sessions, each).deadline - world.view.clock for each in unaware}
        assert min(deadlines.values()) >= max(ttl, NODE_TTL) * SECOND
        for node_id in asked:
            world.register(node_id)
        unaware -= set(asked)

    assert world.call(heartbeats.renew, ("a", "r0")) == ()
    world.wait(ttl - 0.5)
    assert world.node("r0").state is NodeState.READY
    world.wait(0.5)
    assert world.node("r0").state is NodeState.DOWN

"""Deadlines follow the cluster clock, which never runs ahead of real time, and which elections do not reset."""

import pytest

from statemachine.model.cluster import heartbeats, nodes
from tests.statemachine.simulated import await_another_leader, followers, transfer

TTL = 10


@pytest.fixture
def silent(cluster):
    """A node that has registered, and never renews its session."""
    return register_a_follower(cluster)


def register_a_follower(cluster):
    node = followers(cluster)[0]
    description = heartbeats.NodeDescription(node.config.address, "")
    cluster.complete(cluster.caller().call(heartbeats.register, node.name, node.name, description, None))
    return node


def is_down(cluster, node):
    leader = cluster.leader()
    return leader and leader.member.store.view.get(nodes.nodes, node.name).state == "down"


def test_a_session_lapses_at_its_deadline_and_not_before(cluster, silent):
    assert not cluster.world.run(TTL - 0.1, lambda: is_down(cluster, silent))
    assert cluster.world.run(0.2, lambda: is_down(cluster, silent))


def test_a_renewed_session_does_not_lapse(cluster, silent):
    for _ in range(5):
        assert not cluster.world.run(TTL / 2, lambda: is_down(cluster, silent))
        cluster.complete(cluster.caller().call(heartbeats.renew, (silent.name,)))


def test_a_jump_of_the_leaders_clocks_expires_nothing(form):
    cluster = form(checked=False)
    silent = register_a_follower(cluster)

    cluster.leader().wall_offset += 86400
    cluster.leader().loop.jump(3600)

    assert not cluster.world.run(TTL - 3, lambda: is_down(cluster, silent))


def test_an_outage_of_the_whole_cluster_expires_nothing(cluster, silent):
    for node in cluster.nodes.values():
        node.crash()
    cluster.world.run(10 * TTL)
    for node in cluster.nodes.values():
        node.start()
    await_another_leader(cluster, None)

    assert not cluster.world.run(TTL - 1, lambda: is_down(cluster, silent))
    assert cluster.world.run(2, lambda: is_down(cluster, silent))


def test_a_session_lapses_even_if_no_term_lasts_a_second(cluster, silent):
    start = cluster.world.now
    while not cluster.world.run(0.5, lambda: is_down(cluster, silent)):
        transfer(cluster, followers(cluster)[0])
        assert cluster.world.now - start < 2 * TTL


def test_with_no_deadline_pending_nothing_is_appended(form):
    cluster = form(1)
    index = cluster.leader().member.store.index

    cluster.world.run(30)

    assert cluster.leader().member.store.index == index

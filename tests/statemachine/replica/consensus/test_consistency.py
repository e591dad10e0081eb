"""Managers compare their digests, and one that is in the minority stops."""

import pytest

from statemachine.kernel.errors import Diverged
from statemachine.model.kv import store as kv
from statemachine.replica.consensus import consistency
from tests.statemachine.simulated import followers


def corrupt(node, value=b"wrong"):
    node.member.store.state.write(kv.entries, "planted", kv.StoredValue(value, 1))


def test_check_gives_every_managers_digest_at_one_index(cluster):
    found = cluster.complete(cluster.client().check())

    assert found.consistent
    assert list(found.digests) == list(cluster.nodes)
    assert set(found.digests.values()) == {cluster.leader().member.store.digest_at(found.index)}


def test_check_does_not_vouch_for_a_manager_that_is_down(cluster):
    down = followers(cluster)[0]
    down.crash()

    found = cluster.complete(cluster.client(cluster.leader()).check())

    assert not found.consistent
    assert found.digests[down.name] is None


@pytest.mark.parametrize("role", ["leader", "follower"])
def test_a_manager_in_the_minority_stops_and_the_others_go_on(form, role):
    cluster = form(checked=False)
    odd = cluster.leader() if role == "leader" else followers(cluster)[0]

    corrupt(odd)
    cluster.world.run(2 * consistency.INTERVAL)

    assert [node for node in cluster.nodes.values() if node.halted] == [odd]
    assert isinstance(odd.halted, Diverged) and "node rm" in str(odd.halted)
    assert cluster.complete(cluster.client().kv.get("planted")) is None


def test_with_no_majority_nobody_stops_but_nobody_is_healthy(form):
    cluster = form(2, checked=False)

    corrupt(followers(cluster)[0])
    cluster.world.run(2 * consistency.INTERVAL)

    for node in cluster.nodes.values():
        checks = {check.name: check for check in cluster.complete(cluster.client(node).status()).checks}
        assert not checks["state"].ok and "differs" in checks["state"].detail
    assert not cluster.complete(cluster.client().check()).consistent

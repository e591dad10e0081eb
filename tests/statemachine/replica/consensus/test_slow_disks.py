"""A leader whose disk is slower than the others' hands over."""

import pytest

from statemachine.model.kv import store as kv
from tests.statemachine.simulated import await_another_leader


def log_check(cluster, node):
    return next(check for check in cluster.complete(cluster.client(node).status()).checks if check.name == "log")


@pytest.mark.parametrize(("fault", "value", "word"), [("delay", 0.9, "slow"), ("is_full", True, "full")])
def test_a_leader_with_a_slow_or_full_disk_hands_over_and_its_status_says_why(attended, fault, value, word):
    cluster = attended()
    slow = cluster.leader()

    setattr(slow.storage, fault, value)

    await_another_leader(cluster, slow)
    check = log_check(cluster, slow)
    assert not check.ok and word in check.detail and slow.storage.location in check.detail
    setattr(slow.storage, fault, 0)
    cluster.world.run(5)
    assert log_check(cluster, slow).ok


def test_leadership_stays_where_it_is_if_all_disks_are_equally_slow(attended):
    cluster = attended()
    leader = cluster.leader()
    term = leader.member.engine.term
    for node in cluster.nodes.values():
        node.storage.delay = 0.9

    for number in range(10):
        cluster.complete(cluster.caller(leader).call(kv.put, f"key{number}", b""))

    assert leader.leads and leader.member.engine.term == term

"""A leader that the network cuts off from the other managers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import statemachine as sm
from tests.system.faults.checks import assert_agreement, get, put
from tests.system.harness import eventually


@pytest.mark.thorough
def test_a_cut_off_leader_serves_nothing_and_rejoins_after_healing(cluster, network):
    managers = [network.add_manager() for _ in range(3)]
    former, others = cluster.leader(), cluster.followers()
    put(former, "colour", "old")

    with former.connect(timeout=1.5) as client, ThreadPoolExecutor() as pool:
        network.cut_off(former)
        read = pool.submit(client.kv.get, "colour")  # It still believes that it leads.
        write = pool.submit(client.kv.put, "from the minority", "x")
        assert isinstance(read.exception(), sm.Unavailable)
        assert isinstance(write.exception(), sm.Unavailable | sm.OutcomeUnknown)

        put(cluster.leader(among=others), "colour", "new")

        with pytest.raises(sm.Unavailable):
            client.kv.get("colour")
        assert client.kv.get("colour", stale=True).value == b"old"

    network.heal(former)

    eventually(former.is_healthy)
    assert get(former, "colour") == b"new"
    assert_agreement(*managers)

"""Under faults, each ended run is notified, and the simulator's checker notices an alert that is lost."""

import pytest

from statemachine.model.alerts import delivery, queue
from statemachine.model.cluster import nodes
from statemachine.testing.simulator.cluster import SimulatedCluster
from statemachine.testing.simulator.faults import Faults
from statemachine.testing.simulator.invariants import Invariants
from statemachine.testing.simulator.workloads.alerts import AlertWorkload

pytestmark = pytest.mark.thorough


def runs_notified(seed, *, with_faults):
    """Return how many runs ended, or None if one of them was never notified."""
    with SimulatedCluster(seed, with_agents=True) as cluster:
        invariants, load = Invariants(cluster), AlertWorkload(cluster)
        cluster.form(3 if with_faults else 1, node_ttl=4)
        cluster.complete(cluster.join(cluster.managers()[0], role=nodes.RUNNER))
        load.start()
        if with_faults:
            (faults := Faults(cluster, invariants)).inject_for(20)
            faults.end()
        cluster.world.run(10 if with_faults else 60, lambda: False)
        cluster.complete(load.stop())
        return cluster.counts["run notified"] if cluster.world.run(200, load.has_notified_every_run) else None


def test_each_ended_run_is_notified_under_faults():
    counts = [runs_notified(seed, with_faults=True) for seed in range(3)]

    assert None not in counts
    assert sum(counts) >= 6


def test_an_alert_that_is_dropped_after_a_failed_attempt_is_caught(monkeypatch):
    monkeypatch.setattr(delivery, "_retry_later", lambda tx, alert, _: queue.delete(tx, alert))

    assert any(runs_notified(seed, with_faults=False) is None for seed in range(10))

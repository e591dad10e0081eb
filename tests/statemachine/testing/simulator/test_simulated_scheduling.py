"""GPUs and priorities under faults, and that the simulator notices a shared device or an ignored priority."""

from collections import Counter

import pytest

from statemachine.model import devices
from statemachine.model.cluster import nodes
from statemachine.model.jobs import records as jobs
from statemachine.model.scheduling.turns import Turns
from statemachine.testing.simulator.cluster import SimulatedCluster
from statemachine.testing.simulator.faults import Faults
from statemachine.testing.simulator.invariants import Invariants, Violated
from statemachine.testing.simulator.workloads.scheduling import SchedulingWorkload

pytestmark = pytest.mark.thorough


def compete(seed):
    with SimulatedCluster(seed, with_agents=True) as cluster:
        invariants = Invariants(cluster)
        load = SchedulingWorkload(cluster, invariants)
        cluster.form(3, node_ttl=2)
        cluster.complete(cluster.join(cluster.managers()[0], role=nodes.RUNNER))
        load.start()
        (faults := Faults(cluster, invariants)).inject_for(15)
        faults.end()
        cluster.complete(load.stop())
        assert cluster.world.run(300, lambda: (view := cluster.leader_view()) and not any(view.find(jobs.active)))
        return cluster.counts


def test_no_device_has_two_holders_and_priority_is_respected_under_faults():
    counts = sum(map(compete, range(4)), Counter())

    assert counts["GPU granted"] and counts["priority respected"]


def test_a_gpu_that_is_granted_twice_is_caught(monkeypatch):
    monkeypatch.setattr(devices, "available", lambda offered, *_: offered)

    with pytest.raises(Violated, match="two holders"):
        compete(0)


def test_a_scheduler_that_ignores_priority_is_caught(monkeypatch):
    note = Turns.note
    monkeypatch.setattr(Turns, "note", lambda turns, view, job, _, queue: note(turns, view, job, 0, queue))

    with pytest.raises(Violated, match="higher priority"):
        for seed in range(10):
            compete(seed)

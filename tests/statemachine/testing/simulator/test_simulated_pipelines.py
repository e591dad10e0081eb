"""The simulator's pipeline recomputes results under faults, and its checker notices a stage that mixes two runs."""

import pytest

from statemachine.model.cluster import nodes
from statemachine.model.inputs import sources, versions
from statemachine.model.jobs import records as jobs
from statemachine.testing.simulator.cluster import SimulatedCluster
from statemachine.testing.simulator.faults import Faults
from statemachine.testing.simulator.invariants import Invariants, Violated
from statemachine.testing.simulator.workloads.pipelines import PipelineWorkload

pytestmark = pytest.mark.thorough


def run_pipeline(seed, *, with_faults):
    """Run the pipeline alone, which gets through many more runs than it does beside the other workloads."""
    with SimulatedCluster(seed, with_agents=True) as cluster:
        invariants = Invariants(cluster)
        load = PipelineWorkload(cluster, invariants)
        cluster.form(3 if with_faults else 1, node_ttl=4)
        cluster.complete(cluster.join(cluster.managers()[0], role=nodes.RUNNER))
        load.start()
        if with_faults:
            (faults := Faults(cluster, invariants)).inject_for(20)
            faults.end()
        cluster.world.run(20 if with_faults else 200, lambda: False)
        cluster.complete(load.stop())
        assert cluster.world.run(300, lambda: (view := cluster.leader_view()) and not any(view.find(jobs.active)))
        return cluster.counts


def test_a_pipeline_recomputes_results_and_ends_under_faults():
    assert any(run_pipeline(seed, with_faults=True)["result recomputed"] for seed in range(20))


def test_a_stage_that_mixes_two_runs_is_caught(monkeypatch):
    monkeypatch.setattr(sources, "find_mixed_runs", lambda *_: iter(()))

    with pytest.raises(Violated, match="mixes the runs"):
        for seed in range(20):
            run_pipeline(seed, with_faults=False)


def test_a_pipeline_is_restarted_when_a_result_changes_and_still_gives_its_report():
    assert any(run_pipeline(seed, with_faults=False)["report after a restart"] for seed in range(20))


def test_a_report_that_mixes_two_versions_of_a_result_is_caught(monkeypatch):
    monkeypatch.setattr(versions, "replacing", lambda tx, task, earlier: task)

    with pytest.raises(Violated, match="mixes two versions"):
        for seed in range(20):
            run_pipeline(seed, with_faults=False)

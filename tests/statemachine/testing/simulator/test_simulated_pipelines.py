"""The simulator's pipeline recomputes results, and its checker notices a stage that mixes two runs."""

from collections import Counter

import pytest

from statemachine.model.inputs import sources
from statemachine.testing.simulator.invariants import Violated
from statemachine.testing.simulator.simulation import simulate

pytestmark = pytest.mark.thorough
SEEDS = range(4, 500, 5)


def test_a_pipeline_reads_its_inputs_and_recomputes_some_under_faults():
    counts = Counter()
    for seed in SEEDS[:10]:
        if not counts["result recomputed"]:
            counts += simulate(seed).counts

    assert counts["result recomputed"]
    assert counts["input located"]


def test_a_stage_that_mixes_two_runs_is_caught(monkeypatch):
    monkeypatch.setattr(sources, "find_mixed_runs", lambda *_: iter(()))

    with pytest.raises(Violated, match="mixes the runs"):
        for seed in SEEDS:
            simulate(seed)

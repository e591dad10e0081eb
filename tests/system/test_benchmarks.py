"""The benchmarks' own parts still fit the product. Nothing here needs a peer, or judges a time."""

import pkgutil

import pytest

from tests.benchmarks import load, rows, simulated_runners, table
from tests.benchmarks.__main__ import ROWS, import_row
from tests.benchmarks.rows import placement, tasks
from tests.benchmarks.sides import ours
from tests.system.harness import eventually


@pytest.mark.thorough
def test_the_benchmarks_can_load_a_cluster_and_judge_a_figure(tmp_path):
    modules = [module.name for module in pkgutil.iter_modules(rows.__path__, f"{rows.__name__}.")]
    assert sorted(import_row(name).__name__ for name in ROWS) == sorted(modules)
    assert all(import_row(name).measure for name in ROWS)

    with ours.running(tmp_path, size=1) as us, us.leader().connect() as client:
        assert load.apart(load.write, us.doors, 4, 0.1) > 0
        assert load.apart(tasks.time_jobs, us.doors[0], 1, 2)
        invite = client.nodes.invite(role="runner")
        with load.started(simulated_runners.serve, tmp_path, invite.peer, invite.code, ["r0"]):
            assert load.apart(placement.time_placing, 2) > 0
            eventually(lambda: ("r0", "ready") in [(node.name, node.state) for node in client.nodes.list()])

    figure = table.Figure("puts/s", [200, 300, 700], "peer", [100], table.at_least(4))
    assert table.render({"puts": [figure]}).endswith("300 [200-700]  peer    100  3.00x  >= 4x  NOT MET")

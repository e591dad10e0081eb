"""A batch job's fault trial at full size."""

import pytest

from tests.soak.test_processes import report
from tests.system.jobs import scenarios

pytestmark = pytest.mark.timeout(1800)


def test_5000_results_are_collected_though_a_node_dies_for_good(cluster, tmp_path):
    figures = scenarios.collect_through_the_death_of_a_node(cluster, tmp_path, 5000)

    report("A shipped script, while a node dies", figures)
    assert figures["slots rerun"] < 2500

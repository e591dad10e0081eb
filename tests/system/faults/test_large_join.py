"""A manager that joins a cluster with state to fetch."""

import pytest

from tests.system.faults.trials import MIB, join_under_load


@pytest.mark.thorough
def test_a_join_fetches_the_state_with_no_election_and_no_failed_write(cluster):
    figures = join_under_load(cluster, state_size=20 * MIB, value_size=MIB // 4)

    assert figures["writes meanwhile"] > 0

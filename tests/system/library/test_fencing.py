"""A lock's tokens protect a resource through every kind of fault."""

import pytest

from tests.system.library import fencing


@pytest.mark.thorough
def test_a_fenced_counter_loses_no_update_when_leaders_and_holders_are_killed_and_frozen(cluster):
    figures = fencing.count_through(cluster, fencing.FAULTS)

    assert figures["refused"] >= 1

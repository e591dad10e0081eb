"""Histories that are recorded through etcd's API are linearizable, and watches show exactly their writes."""

import pytest

from tests.system.etcd.histories import FAULTS, kills_and_pauses


@pytest.mark.thorough
def test_histories_through_etcds_api_are_linearizable_and_watched_exactly_through_kills_and_pauses(cluster):
    figures = kills_and_pauses(cluster, seed=1, faults=FAULTS)

    assert figures["writes ended with 'etcdserver: no leader'"] > 0
    assert figures["progress notices"] > 0
    assert figures["watches resumed"] > 2

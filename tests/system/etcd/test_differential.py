"""raftctl answers random requests as a real etcd does. `differences.py` lists the exceptions."""

import pytest

from tests.system.etcd.differential import compare_with_etcd
from tests.system.imports.rigs import needs_etcd


@needs_etcd
@pytest.mark.thorough
def test_random_requests_get_the_same_answers_as_from_etcd(cluster):
    """The requests go to a follower, which applies each write only after it has been acknowledged."""
    figures = compare_with_etcd(cluster, seed=1, requests=1000, managers=2)

    assert figures["events"] > 500
    assert figures["fragments"] > 0
    assert 0 < figures["refusals"] < figures["requests"] / 3

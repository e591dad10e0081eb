"""The trials of etcd's API at full length. Run them with `make soak-etcd`, which shows the figures."""

import pytest

from tests.soak.test_processes import report
from tests.system.etcd.differential import compare_with_etcd
from tests.system.etcd.histories import FAULTS, kills_and_pauses
from tests.system.imports.rigs import needs_etcd

pytestmark = pytest.mark.timeout(1800)


@needs_etcd
@pytest.mark.parametrize(("managers", "role"), [(1, "leader"), (2, "follower")])
def test_fifty_thousand_requests_get_the_same_answers_as_from_etcd(cluster, seed, managers, role):
    report(f"Requests to a {role}", compare_with_etcd(cluster, seed, requests=50_000, managers=managers))


def test_histories_through_etcds_api_are_linearizable_through_thirty_five_kills_and_pauses(cluster, seed):
    report("Kills and pauses", kills_and_pauses(cluster, seed, 5 * FAULTS))

"""The runner's trial at full length."""

import pytest

from tests.soak.test_processes import report
from tests.system.runner import trials


@pytest.mark.timeout(1800)
def test_a_thousand_slots_run_once_each_while_a_daemon_is_killed_every_second(cluster, seed):
    figures = trials.random_kills(cluster, slots=1000, seed=seed)

    report("Daemons killed under a job", figures)
    assert figures["kills"] >= 10

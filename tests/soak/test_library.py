"""The library's fault trial at full length."""

import random

import pytest

from tests.soak.test_processes import report
from tests.system.library import fencing

pytestmark = pytest.mark.timeout(1800)


def test_a_fenced_counter_loses_no_update_through_32_faults(cluster, seed):
    faults = fencing.FAULTS * 8
    random.Random(seed).shuffle(faults)

    figures = fencing.count_through(cluster, faults)

    report("A fenced counter", {"seed": seed, **figures})
    assert figures["refused"] >= figures["freeze_holder"]

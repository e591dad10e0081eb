"""The soak uses the system tests' rigs."""

import os
import secrets

import pytest

from tests.system.conftest import cluster, pytest_runtest_makereport
from tests.system.faults.conftest import mount

__all__ = ["cluster", "mount", "pytest_runtest_makereport"]


@pytest.fixture
def seed():
    """A new one for each run, unless SEED gives that of an earlier one."""
    return int(os.environ.get("SEED") or secrets.randbelow(10**6))

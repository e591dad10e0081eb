"""Fixtures for the tests of etcd's clients. A test that fails shows the ends of the clients' and managers' logs."""

import contextlib

import pytest

from tests.clients.rigs import Managers, Programs
from tests.system.conftest import _ctrl_c_reaches_commands, cluster, pytest_runtest_makereport
from tests.system.faults.conftest import network

__all__ = ["_ctrl_c_reaches_commands", "cluster", "network", "pytest_runtest_makereport"]


@pytest.fixture
def host(network):
    """A network namespace with only loopback, so that no program can reach out, and any port is free."""
    return network.add_isolated_host()


@pytest.fixture
def managers(cluster, host):
    return Managers(cluster, prefix=host.prefix)


@pytest.fixture
def programs(tmp_path, host):
    with contextlib.closing(Programs(tmp_path / "programs", host.prefix)) as made:
        yield made

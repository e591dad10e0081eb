"""Fixtures for injecting faults. Each is torn down after the cluster's processes have ended."""

import contextlib

import pytest

from tests.system.faults.disks import mounting
from tests.system.faults.network import Network
from tests.system.harness import Cluster


@pytest.fixture
def mount(cluster):
    with mounting(cluster) as function:
        yield function


@pytest.fixture
def network(cluster):
    with contextlib.closing(Network(cluster)) as made:
        yield made


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    """Three managers that a module's tests share. Each test must leave three healthy managers behind."""
    with Cluster(tmp_path_factory.mktemp("trio")) as made:
        yield made.form(3)

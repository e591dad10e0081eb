"""Fixtures and words for tests on the simulated cluster. Its invariants are checked throughout each of them."""

import contextlib

import pytest

from statemachine.testing import workload
from statemachine.testing.cluster import SimulatedCluster
from statemachine.testing.invariants import Invariants


@pytest.fixture
def form():
    with contextlib.ExitStack() as stack:

        def make(managers=3, *, apps=(), settings=None, checked=True):
            cluster = stack.enter_context(SimulatedCluster(apps=[workload.app, *apps], settings=settings))
            if checked:
                Invariants(cluster)
            return cluster.form(managers)

        yield make


@pytest.fixture
def cluster(form):
    return form()


def followers(cluster):
    return [node for node in cluster.nodes.values() if node.is_up and node is not cluster.leader()]


def isolate(cluster, node):
    cluster.network.cut([node.name], list(cluster.nodes))


def await_another_leader(cluster, former):
    cluster.await_(lambda: cluster.leader() not in (None, former))
    return cluster.leader()


def transfer(cluster, node):
    assert cluster.complete(cluster.client(node).transfer_leadership(node.name)) == node.name

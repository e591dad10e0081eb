"""Clusters with runners in them."""

import contextlib

import pytest

from tests.system.faults.network import Network
from tests.system.harness import Cluster, eventually
from tests.system.nodes.issuer import Certifier


@pytest.fixture(scope="session")
def _pair(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("pair")) as made:
        made.add("--metrics", "127.0.0.1:0", "--node-ttl", "30s")  # Tests kill the runner, and take their time.
        made.add_runner("--metrics", "127.0.0.1:0", "--label", "disk=ssd")
        yield made


@pytest.fixture
def pair(_pair):
    """A healthy manager and its runner, both with metrics. Any other node that a test adds is removed after it."""
    both = _pair.nodes[0], _pair.runners[0]
    for node in both:
        if not node.is_running:
            node.start()
        eventually(node.is_healthy)
    yield _pair
    del _pair.nodes[1:], _pair.runners[1:]
    if both[0].is_running:
        with both[0].connect() as client:
            for other in client.nodes.list():
                if other.id not in (node.id for node in both):
                    client.nodes.remove(other.id)


@pytest.fixture
def manager(pair):
    return pair.nodes[0]


@pytest.fixture
def runner(pair):
    return pair.runners[0]


@pytest.fixture(params=["manager", "runner"])
def either(request, pair):
    return request.getfixturevalue(request.param)


@pytest.fixture
def certifier(manager, tmp_path):
    return Certifier.from_backup(manager, tmp_path / "backup")


@pytest.fixture
def network(cluster):
    with contextlib.closing(Network(cluster)) as made:
        yield made

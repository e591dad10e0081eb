"""A manager that runs no tasks and a runner that does, so that the cluster's copy outlives the runner's daemon."""

import pytest

from tests.system.faults.conftest import mount
from tests.system.harness import Cluster

__all__ = ["mount"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("pair")) as made:
        manager = made.add("--node-ttl", "2m")
        manager.run("node", "cordon", manager.name)
        made.add_runner("--cpu", "8")
        yield made


@pytest.fixture
def manager(pair):
    return pair.nodes[0]


@pytest.fixture
def runner(pair):
    if not pair.runners[0].is_running:
        pair.runners[0].start()
    return pair.runners[0]


@pytest.fixture
def jobs(manager, runner):
    with manager.connect() as client:
        yield client.jobs

"""Two clusters that the tests share. Each test finds their nodes up, and its jobs are stopped after it."""

import contextlib

import pytest

from tests.system.disks.rigs import Disk, cluster_with_disks
from tests.system.harness import eventually


@pytest.fixture
def cluster(tmp_path):
    with cluster_with_disks(tmp_path / "cluster") as made:
        yield made


@pytest.fixture(scope="package")
def calm(tmp_path_factory):
    """A manager and a runner. Neither is declared down during a test."""
    with cluster_with_disks(tmp_path_factory.mktemp("calm")) as made:
        made.add("--node-ttl", "2m")
        made.add_runner()
        yield made


@pytest.fixture(scope="package")
def brisk(tmp_path_factory):
    """A manager that runs no tasks, and two runners. A node is down after 2 s, and a shared lease lapses after 4 s."""
    with cluster_with_disks(tmp_path_factory.mktemp("brisk")) as made:
        manager = made.add("--node-ttl", "2s")
        with manager.connect() as client:
            client.nodes.cordon(manager.name)
        made.add_runner()
        made.add_runner()
        yield made


@pytest.fixture
def site(request):
    """Return the cluster that the test has asked for, or else `calm`."""
    return request.getfixturevalue(
        next((name for name in ("brisk", "cluster") if name in request.fixturenames), "calm")
    )


@pytest.fixture
def manager(site):
    return site.nodes[0]


@pytest.fixture
def runner(site):
    return site.runners[0]


@pytest.fixture
def client(site, manager):
    for node in site.runners:
        node.resume() if node.is_running else node.start()
    with manager.connect() as made:
        eventually(lambda: all(made.nodes.inspect(node.name).state == "ready" for node in site.runners))
        yield made


@pytest.fixture
def new_disk(site, client):
    def make(*args, **options):
        endings.callback((disk := Disk(site, client, *args, **options)).end_jobs)
        return disk

    with contextlib.ExitStack() as endings:
        yield make

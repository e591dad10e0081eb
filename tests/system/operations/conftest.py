import pytest

from tests.system.harness import Cluster


@pytest.fixture(scope="package")
def pair(tmp_path_factory):
    """A manager and a runner."""
    with Cluster(tmp_path_factory.mktemp("operations")) as made:
        yield made.add("--label", "zone=east"), made.add_runner()


@pytest.fixture
def manager(pair):
    return pair[0]


@pytest.fixture
def client(manager):
    with manager.connect() as made:
        yield made
        for job in made.jobs.list(active=True):
            made.jobs.stop(job.name)

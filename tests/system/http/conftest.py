import secrets

import pytest

from tests.system.harness import Cluster
from tests.system.http.client import Api, new_token


@pytest.fixture(scope="session")
def http_cluster(tmp_path_factory):
    """Two managers, for tests that do them no harm. The first serves https, and the second http on loopback."""
    with Cluster(tmp_path_factory.mktemp("http")) as made:
        made.add("--http", "https://127.0.0.1:0")
        made.add("--http", "http://127.0.0.1:0")
        yield made


@pytest.fixture(scope="session")
def manager(http_cluster):
    return http_cluster.nodes[1]


@pytest.fixture(scope="session")
def admin_token(manager):
    return new_token(manager)[1]


@pytest.fixture
def api(manager, admin_token):
    """An admin's client of the follower."""
    with Api.of(manager, admin_token) as client:
        yield client


@pytest.fixture
def name():
    return f"t{secrets.token_hex(4)}"

import secrets

import pytest

from tests.system.etcd.client import Etcd
from tests.system.harness import Cluster


@pytest.fixture(scope="session")
def etcd_cluster(tmp_path_factory):
    """Two managers, for tests that do them no harm. The first leads and needs a login, and the second needs none."""
    with Cluster(tmp_path_factory.mktemp("etcd")) as made:
        made.add("--etcd", "https://127.0.0.1:0")
        made.add("--etcd", "http://127.0.0.1:0")
        yield made


@pytest.fixture
def etcd(etcd_cluster):
    """A client of the follower's loopback port."""
    with Etcd(etcd_cluster.nodes[1].etcd_url) as client:
        yield client


@pytest.fixture
def prefix():
    """The beginning of this test's own keys. Their range ends at `prefix + b"\\xff"`."""
    return f"{secrets.token_hex(4)}/".encode()

import pytest


@pytest.fixture
def store(cluster):
    return cluster.client(cluster.leader()).kv

"""What the tests of the library share."""

import secrets

import pytest

from tests.system.library.rigs import Replicas


@pytest.fixture
def replicas(tmp_path):
    with Replicas(tmp_path) as made:
        yield made


@pytest.fixture
def client(node):
    """The owner's client of the shared cluster."""
    with node.connect() as made:
        yield made


@pytest.fixture
def key():
    """A name for a key or a lock that no other test uses."""
    return f"library-{secrets.token_hex(4)}"

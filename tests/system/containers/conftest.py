"""A node that runs containers changes its host's network, so each node here has a network namespace of its own."""

import contextlib

import pytest

from tests.system.containers.rigs import Hosts, build_image


@pytest.fixture(scope="session")
def layout(tmp_path_factory):
    return build_image(tmp_path_factory.mktemp("image"))


@pytest.fixture
def hosts(cluster, layout):
    with contextlib.closing(Hosts(cluster)) as made:
        yield made

import pytest

from tests.statemachine.model.disk_world import DiskWorld
from tests.statemachine.model.world import World


@pytest.fixture
def world():
    return World()


@pytest.fixture
def disk_world():
    """Three nodes, and a disk called `data` on `a`."""
    disk_world = DiskWorld()
    disk_world.make()
    return disk_world

import pytest

from tests.statemachine.model.world import World


@pytest.fixture
def world():
    return World()

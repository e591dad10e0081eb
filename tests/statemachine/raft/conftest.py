import pytest

from tests.statemachine.raft.rig import rigs


@pytest.fixture
def new_rig():
    with rigs() as make:
        yield make

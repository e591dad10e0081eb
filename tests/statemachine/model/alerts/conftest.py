import pytest

from tests.statemachine.model.alerts.world import AlertWorld


@pytest.fixture
def world():
    return AlertWorld()

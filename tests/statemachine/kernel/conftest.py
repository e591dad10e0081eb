import pytest

from statemachine.kernel import blobs, requests
from tests.statemachine.kernel import bank
from tests.statemachine.kernel.bench import Bench


@pytest.fixture
def bench():
    return Bench(bank.app, requests.app, blobs.app)

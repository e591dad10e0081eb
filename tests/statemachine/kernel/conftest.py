import pytest

from statemachine.kernel import blobs, dedup
from tests.statemachine.kernel import bank
from tests.statemachine.kernel.bench import Bench


@pytest.fixture
def bench():
    return Bench(bank.app, dedup.app, blobs.app)

"""The `local_cluster` fixture for pytest.

To use it, put `pytest_plugins = ["statemachine.testing.fixtures"]` in conftest.py.
"""

import contextlib
from collections.abc import Iterator
from typing import Protocol

import pytest

from statemachine.kernel import App
from statemachine.testing.local import LocalCluster


class MakeCluster(Protocol):
    def __call__(self, app: App | None = None, *, size: int = 3, seed: int = 0) -> LocalCluster: ...


@pytest.fixture
def local_cluster() -> Iterator[MakeCluster]:
    """Provide a function that makes a `LocalCluster` for an app. Each is checked and closed when the test ends."""
    with contextlib.ExitStack() as made:

        def make(app: App | None = None, *, size: int = 3, seed: int = 0) -> LocalCluster:
            return made.enter_context(LocalCluster(app, size=size, seed=seed))

        yield make

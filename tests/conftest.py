"""What every test shares: `async def` tests run on a loop of their own, and fuzzing is repeatable."""

import asyncio
import gc
import inspect
import sys

import pytest
import uvloop
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_sessionstart():
    gc.disable()  # Collecting the tests creates millions of objects that last for the whole run.
    sys.dont_write_bytecode = False  # Otherwise every worker of every run would rewrite each test's assertions.


def pytest_collection_finish():
    sys.dont_write_bytecode = bool(sys.flags.dont_write_bytecode)
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


@pytest.fixture(params=["lazy", "eager"] if sys.version_info >= (3, 12) else ["lazy"])
def task_factory(request):
    """Each way in which this Python's loops can start a task."""
    return asyncio.eager_task_factory if request.param == "eager" else None


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    wanted = inspect.signature(test).parameters
    run = uvloop.run if pyfuncitem.nodeid.startswith("tests/raftctl/") else asyncio.run  # As in the daemon.
    run(test(**{name: value for name, value in pyfuncitem.funcargs.items() if name in wanted}))
    return True

"""Every way in which a hook can fail ends in an ordinary exception, and never hangs or stops the event loop."""

import asyncio
import contextlib
import sys
import threading

import pytest

from statemachine.runtime.hook_runner import run_hook
from tests.system.harness import TIMEOUT


def exhausts_an_iterator():
    next(iter(()))


def exits():
    sys.exit(1)


async def exits_on_the_loop():
    sys.exit(1)


async def awaits_what_it_cancelled():
    (child := asyncio.create_task(asyncio.Event().wait())).cancel()
    await child


class Abort(BaseException):
    pass


def aborts():
    raise Abort


async def aborts_on_the_loop():
    raise Abort


async def async_generator():
    yield


def generator():
    yield


@pytest.mark.parametrize(
    ("hook", "words"),
    [
        (exhausts_an_iterator, "StopIteration"),
        (exits, "SystemExit"),
        (exits_on_the_loop, "SystemExit"),
        (aborts, "Abort"),
        (aborts_on_the_loop, "Abort"),
        (awaits_what_it_cancelled, "CancelledError"),
        (lambda: async_generator(), "would never run"),
        (lambda: asyncio.sleep(0), "would never run"),
        (contextlib.contextmanager(generator), "would never run"),
        (contextlib.asynccontextmanager(async_generator), "would never run"),
    ],
)
async def test_it_ends_in_an_ordinary_exception(hook, words):
    await asyncio.wait([run := asyncio.create_task(run_hook(hook, None, threading.Event()))], timeout=TIMEOUT)

    assert isinstance(run.exception(), Exception) and words in str(run.exception())

"""Runs one hook, in whichever of its four forms it was written: coroutine, async generator, generator or function."""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from statemachine.kernel.errors import Invalid
from statemachine.threads import DaemonThreads


def back_offs() -> Iterator[float]:
    """How long to wait before each restart of a hook that crashes."""
    pause = 0.1
    while True:
        yield pause
        pause = min(2 * pause, 10.0)


def check(hook: Any) -> None:
    try:
        signature = inspect.signature(hook)
        signature.bind(*[None][: len(signature.parameters)])
    except (TypeError, ValueError):
        raise Invalid("a hook is a function with one parameter, or with none") from None


def is_async(hook: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(hook) or inspect.isasyncgenfunction(hook)


def name_of(hook: Callable[..., Any]) -> str:
    return str(getattr(hook, "__name__", hook))


async def run_hook(hook: Callable[..., Any], argument: object) -> None:
    """Run until cancelled, which is what tears the hook down. A hook may leave out its one parameter."""
    arguments = (argument,) if inspect.signature(hook).parameters else ()
    if not is_async(hook):
        await _run_on_a_thread(lambda: hook(*arguments))
    elif isinstance(started := hook(*arguments), AsyncIterator):
        await anext(started, None)
        try:
            await asyncio.Event().wait()
        finally:
            await anext(started, None)
    else:
        await started


async def _run_on_a_thread(start: Callable[[], Any]) -> None:
    demoted = threading.Event()

    def live() -> None:
        started = start()
        if isinstance(started, Iterator):
            next(started, None)
            demoted.wait()
            next(started, None)
        elif inspect.iscoroutine(started):
            started.close()
            raise TypeError("a hook that returns a coroutine must itself be an `async def`")

    threads = DaemonThreads()
    life = asyncio.get_running_loop().run_in_executor(threads, live)
    try:
        await asyncio.wait([life])
    finally:
        demoted.set()
        while not life.done():  # A thread can't be cancelled, and what the hook holds must outlast it.
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([life])
        threads.shutdown()
        life.result()

"""Runs one hook, in whichever of its four forms it was written: coroutine, async generator, generator or function."""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any

from statemachine.kernel.errors import Invalid
from statemachine.runtime.backoff import Backoff
from statemachine.runtime.threads import DaemonThreads

_NOT_STARTED = Coroutine, AsyncIterator, contextlib.ContextDecorator, contextlib.AsyncContextDecorator


def restart_delays() -> Backoff:
    """Return how long to wait before each restart of a hook that crashes."""
    return Backoff(0.1, 10.0)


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


async def run_hook(hook: Callable[..., Any], argument: object, over: threading.Event) -> None:
    """Run until cancelled, which is what tears the hook down. A hook may leave out its one parameter.

    `over` is set some time before that. It tells a cancellation from outside from one within the hook.
    """
    try:
        await _run(hook, (argument,) if inspect.signature(hook).parameters else (), over)
    except (Exception, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:  # SystemExit would end the loop, and CancelledError pass for a demotion.
        if isinstance(error, asyncio.CancelledError) and _is_being_cancelled():
            raise
        raise RuntimeError(f"the hook raised {error!r}") from error


def _is_being_cancelled() -> bool:
    return bool((task := asyncio.current_task()) and task.cancelling())


async def _run(hook: Callable[..., Any], arguments: tuple[object, ...], over: threading.Event) -> None:
    if not is_async(hook):
        await _run_on_a_thread(lambda: hook(*arguments))
    elif isinstance(started := hook(*arguments), AsyncIterator):
        await anext(started, None)
        try:
            if not (over.is_set() and _is_being_cancelled()):  # Or else it has swallowed its cancellation.
                await asyncio.Event().wait()
        finally:
            await anext(started, None)
    else:
        await started


async def _run_on_a_thread(start: Callable[[], Any]) -> None:
    demoted = threading.Event()

    def live() -> None:
        try:
            started = start()
        except StopIteration as error:  # A future can't carry it, and would never be done.
            raise RuntimeError("the hook raised StopIteration") from error
        if isinstance(started, Iterator):
            next(started, None)
            demoted.wait()
            next(started, None)
        elif isinstance(started, _NOT_STARTED):
            if inspect.iscoroutine(started):
                started.close()
            raise TypeError(
                f"what the hook returned would never run: {started!r}. "
                "Give an `async def` or a generator function itself, or a `functools.partial` of one."
            )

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

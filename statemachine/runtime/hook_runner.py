"""Runs one hook, whether it is a coroutine function, an async generator, a generator or a plain function.

Async hooks run on the event loop, and the others on a thread of their own. A generator's code before its `yield` is its
set-up, and the code after it is its teardown. Leader hooks and the hooks of `cluster.elect` both run this way.
"""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any

from statemachine.kernel.errors import Invalid
from statemachine.runtime import green
from statemachine.runtime.backoff import Backoff
from statemachine.runtime.concurrency import wait_despite_cancellation
from statemachine.runtime.threads import HookThreads

_NEVER_RUN_TYPES = Coroutine, AsyncIterator, contextlib.ContextDecorator, contextlib.AsyncContextDecorator


def restart_delays() -> Backoff:
    """Return how long to wait before each restart of a hook that crashes."""
    return Backoff(0.1, 10.0)


def check(hook: Any) -> None:
    """Raise `Invalid` unless `hook` can be called with one argument or with none."""
    try:
        signature = inspect.signature(hook)
        signature.bind(*[None][: len(signature.parameters)])
    except (TypeError, ValueError):
        raise Invalid("a hook is a function with one parameter, or with none") from None


def is_async(hook: Callable[..., Any]) -> bool:
    """Return whether a hook runs on the event loop rather than on a thread."""
    return inspect.iscoroutinefunction(hook) or inspect.isasyncgenfunction(hook)


def name_of(hook: Callable[..., Any]) -> str:
    """Return the name by which a hook appears in logs."""
    return str(getattr(hook, "__name__", hook))


async def run_hook(hook: Callable[..., Any], argument: object, ending: threading.Event) -> None:
    """Run a hook until it returns or the calling task is cancelled. Cancellation tears the hook down.

    The hook is given `argument` if it has a parameter. The caller sets `ending` before it cancels, which tells that
    cancellation apart from one that the hook has caused itself.
    """
    try:
        await _run(hook, (argument,) if inspect.signature(hook).parameters else (), ending)
    except (Exception, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:  # SystemExit would end the loop, and CancelledError would look like a demotion.
        if isinstance(error, asyncio.CancelledError) and _is_being_cancelled():
            raise
        raise RuntimeError(f"the hook raised {error!r}") from error


def _is_being_cancelled() -> bool:
    return bool((task := asyncio.current_task()) and task.cancelling())


async def _run(hook: Callable[..., Any], arguments: tuple[object, ...], ending: threading.Event) -> None:
    if not is_async(hook):
        await _run_on_a_thread(lambda: hook(*arguments))
    elif isinstance(started := hook(*arguments), AsyncIterator):
        await anext(started, None)
        try:
            if not (ending.is_set() and _is_being_cancelled()):  # The hook may have swallowed its cancellation.
                await asyncio.Event().wait()
        finally:
            await anext(started, None)
    else:
        await started


async def _run_on_a_thread(start: Callable[[], Any]) -> None:
    demoted = green.Event()

    def run() -> None:
        try:
            started = start()
        except StopIteration as error:  # A future can't hold StopIteration, and would never complete.
            raise RuntimeError("the hook raised StopIteration") from error
        if isinstance(started, Iterator):
            next(started, None)
            demoted.wait()
            next(started, None)
        elif isinstance(started, _NEVER_RUN_TYPES):
            if inspect.iscoroutine(started):
                started.close()
            raise TypeError(
                f"what the hook returned would never run: {started!r}. "
                "Give an `async def` or a generator function itself, or a `functools.partial` of one."
            )

    threads = HookThreads()
    finished = asyncio.get_running_loop().run_in_executor(threads, run)
    try:
        await asyncio.wait([finished])
    finally:
        demoted.set()
        await wait_despite_cancellation(finished)  # A thread can't be cancelled, and must not outlive its owner.
        threads.shutdown()
        finished.result()

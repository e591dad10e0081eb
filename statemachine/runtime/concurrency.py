"""Small asyncio building blocks: waiting for a condition, and running background tasks that have an owner.

A task that is started with `race`, `running` or `owning` has ended by the time its owner returns. Tasks are stopped in
a fixed order, so that a simulation with the same seed always runs the same way.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from statemachine.kernel.errors import Error

T = TypeVar("T")


class Signal:
    """A notification that can be fired many times. Each firing wakes the tasks that are waiting at that moment."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], Callable[[], object] | None] = {}

    def fire(self) -> None:
        """Wake every waiter whose condition holds, or that has none. The conditions are evaluated during this call."""
        for waiter, condition in self._waiters.items():
            if not waiter.done() and (condition is None or condition()):
                waiter.set_result(None)

    async def wait(self, condition: Callable[[], object] | None = None) -> None:
        """Wait for the next firing or, with `condition`, for the next firing at which it is true."""
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = condition
        try:
            await waiter
        finally:
            del self._waiters[waiter]

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until `condition` is true or `timeout` has passed, and return whether it is true.

        The condition is checked at once, and then only when the signal fires.
        """
        if condition():
            return True
        if timeout is None:  # Even a timeout of None costs several microseconds.
            while True:
                await self.wait(condition)
                if condition():
                    return True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self.wait(condition)
        return bool(condition())


def exact_clock() -> Callable[[], float]:
    """Return a function that reads the running loop's clock precisely. uvloop's `time` changes only once a turn."""
    loop = asyncio.get_running_loop()
    return time.monotonic if type(loop).__module__ == "uvloop" else loop.time


def exact_time() -> float:
    """Read the `exact_clock` once."""
    return exact_clock()()


def settle(future: "asyncio.Future[T]", result: T | Exception) -> None:
    """Complete a future with a result or an exception. Do nothing if it is already done or cancelled."""
    if future.done():
        return
    if isinstance(result, Exception):
        future.set_exception(result)
        future.exception()  # Mark it as retrieved, since its waiter may be cancelled in this same turn.
    else:
        future.set_result(result)


async def first_where(items: AsyncGenerator[T, None], condition: Callable[[T], object]) -> T:
    """Return the first item of an endless generator, such as a watch, that meets `condition`. Close the generator."""
    async with contextlib.aclosing(items):
        while True:
            if condition(item := await anext(items)):
                return item


async def off_loop(function: Callable[..., T], *args: object) -> T:
    """Run a blocking function on a thread, and return its result.

    If the caller is cancelled, the cancellation is raised only after the function has returned, so no work outlives it.
    """
    work = asyncio.get_running_loop().run_in_executor(None, function, *args)
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        await wait_despite_cancellation(asyncio.gather(work, return_exceptions=True))
        raise


async def wait_despite_cancellation(future: "asyncio.Future[Any]") -> None:
    """Wait until `future` is done, and ignore any cancellation of the calling task meanwhile."""
    while not future.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([future])


async def stop(*tasks: "asyncio.Task[Any]") -> None:
    """Cancel tasks, and wait until they have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def race(*work: Coroutine[Any, Any, T]) -> T:
    """Run coroutines together, and return the result or raise the error of the first that ends.

    The others are cancelled and awaited before this returns, in reverse order.
    """
    async with contextlib.AsyncExitStack() as stack:
        tasks = [await stack.enter_async_context(owning(coroutine)) for coroutine in work]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()


@contextlib.asynccontextmanager
async def running(work: Coroutine[Any, Any, T]) -> AsyncIterator["asyncio.Task[T]"]:
    """Run `work` as a background task until the block ends. An unexpected exception in the task is logged."""
    async with owning(work) as task:
        task.add_done_callback(_report_bug)
        yield task


@contextlib.asynccontextmanager
async def owning(work: Coroutine[Any, Any, T]) -> AsyncIterator["asyncio.Task[T]"]:
    """Run `work` as a background task until the block ends. The caller must check the task for an exception."""
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        await stop(task)


def _report_bug(task: "asyncio.Task[Any]") -> None:
    if not task.cancelled() and (error := task.exception()) and not isinstance(error, Error | OSError):
        task.get_loop().call_exception_handler({"message": "work in the background failed", "exception": error})

"""Small asyncio building blocks that the engine, the replica and the client share."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from statemachine.kernel.errors import Error

T = TypeVar("T")


class Signal:
    """Wakes whoever waits, each time it fires."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], Callable[[], object] | None] = {}

    def fire(self) -> None:
        for waiter, condition in self._waiters.items():
            if not waiter.done() and (condition is None or condition()):
                waiter.set_result(None)

    async def wait(self, condition: Callable[[], object] | None = None) -> None:
        """Wait for the next firing, or the next at which `condition` holds."""
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = condition
        try:
            await waiter
        finally:
            del self._waiters[waiter]

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until `condition` holds after a firing, or `timeout` has passed. Returns whether it holds."""
        if condition():
            return True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self.wait(condition)
        return bool(condition())


def exact_clock() -> Callable[[], float]:
    """The running loop's clock, as it is at each call. uvloop reads its own only once a turn."""
    loop = asyncio.get_running_loop()
    return time.monotonic if type(loop).__module__.startswith("uvloop") else loop.time


def settle(future: "asyncio.Future[T]", result: T | Exception) -> None:
    """Give a future its result or its error, unless its waiter has given up."""
    if future.done():
        return
    if isinstance(result, Exception):
        future.set_exception(result)
        future.exception()  # A waiter that is cancelled in this same turn never looks, and that is no fault.
    else:
        future.set_result(result)


async def off_loop(function: Callable[..., T], *args: object) -> T:
    """Run blocking work on a thread. Cancellation waits for it, so that no work outlives its owner."""
    work = asyncio.get_running_loop().run_in_executor(None, function, *args)
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        ended = asyncio.gather(work, return_exceptions=True)
        while not ended.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.shield(ended)
        raise


async def stop(*tasks: "asyncio.Task[Any]") -> None:
    """Cancel tasks, and wait until they have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def race(*work: Coroutine[Any, Any, T]) -> T:
    """The result or error of whichever ends first. The others have been stopped by then, last first."""
    async with contextlib.AsyncExitStack() as stack:
        tasks = [await stack.enter_async_context(owning(coroutine)) for coroutine in work]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()


@contextlib.asynccontextmanager
async def running(work: Coroutine[Any, Any, T]) -> AsyncIterator["asyncio.Task[T]"]:
    """Run `work` beside the block, and stop it when the block ends. A fault of ours in it is logged."""
    async with owning(work) as task:
        task.add_done_callback(_report_fault)
        yield task


@contextlib.asynccontextmanager
async def owning(work: Coroutine[Any, Any, T]) -> AsyncIterator["asyncio.Task[T]"]:
    """As `running`, for a caller that looks at how the work ended."""
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        await stop(task)


def _report_fault(task: "asyncio.Task[Any]") -> None:
    if not task.cancelled() and (error := task.exception()) and not isinstance(error, Error | OSError):
        task.get_loop().call_exception_handler({"message": "work in the background failed", "exception": error})

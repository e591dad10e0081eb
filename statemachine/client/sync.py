"""What the blocking client is made of: its base class, and adapters for async generators and context managers."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

from statemachine.kernel.errors import Error
from statemachine.runtime.concurrency import stop
from statemachine.runtime.threads import LoopRunner

A_co = TypeVar("A_co", covariant=True)
T = TypeVar("T")


class Blocking(Generic[A_co]):
    """The base class of a blocking wrapper. It holds an async object, and the event loop that runs its methods."""

    def __init__(self, runner: LoopRunner, inner: A_co) -> None:
        self._runner, self._inner = runner, inner


def iterate(runner: LoopRunner, items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """Yield the items of an async generator, running each step on the runner's event loop.

    That loop also closes the async generator once it is garbage collected.
    """
    while True:
        try:
            item = runner.run(items.__anext__)
        except StopAsyncIteration:
            return
        yield item


@contextlib.contextmanager
def entered(runner: LoopRunner, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
    """Enter an async context manager from blocking code. It is always exited, even after Ctrl-C at any moment."""
    holder, process = _ContextHolder(manager), os.getpid()
    try:
        yield runner.run(holder.enter)
        # A forked child must not release what its parent holds, and the interpreter's exit has released everything.
        if os.getpid() == process and not holder.is_over and not sys.is_finalizing():
            runner.run(holder.leave)
    except BaseException:
        if os.getpid() == process:
            with contextlib.suppress(Error):
                runner.run(holder.abort)
        raise


class InOwnTask(AbstractAsyncContextManager[T]):
    """Wraps an async context manager that may never be exited. The event loop's shutdown then exits it in order."""

    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._holder = _ContextHolder(manager)

    async def __aenter__(self) -> T:
        try:
            return await self._holder.enter()
        except asyncio.CancelledError:
            await self._holder.abort()
            raise

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await (self._holder.abort() if kind else self._holder.leave())


class _ContextHolder(Generic[T]):
    """Holds an async context manager open in a single task, so that the same task enters and exits it."""

    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._manager = manager
        self._leaving = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def is_over(self) -> bool:
        """Whether the context manager has been exited already, because the client was closed."""
        return self._task is not None and self._task.cancelled()

    async def enter(self) -> T:
        value: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._hold_open(value))
        either: list[asyncio.Future[Any]] = [value, self._task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not value.done():
            await self._task
        return value.result()

    async def leave(self) -> None:
        self._leaving.set()
        if self._task:
            await asyncio.shield(self._task)

    async def abort(self) -> None:
        if self._task:
            await stop(self._task)

    async def _hold_open(self, value: "asyncio.Future[T]") -> None:
        async with self._manager as inside:
            value.set_result(inside)
            await self._leaving.wait()

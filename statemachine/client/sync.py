"""Turns the async client's methods into blocking ones with the same types."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from statemachine.kernel.errors import Error
from statemachine.runtime.concurrency import stop
from statemachine.runtime.threads import LoopRunner

A = TypeVar("A")
A_co = TypeVar("A_co", covariant=True)
P = ParamSpec("P")
T = TypeVar("T")


class Blocking(Generic[A_co]):
    """A blocking face for an async object."""

    def __init__(self, runner: LoopRunner, inner: A_co) -> None:
        self._runner, self._inner = runner, inner


def blocking(method: Callable[Concatenate[A, P], Awaitable[T]]) -> Callable[Concatenate[Blocking[A], P], T]:
    def call(self: Blocking[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._runner.run(lambda: method(self._inner, *args, **kwargs))

    functools.update_wrapper(call, method)
    return call


def blocking_iterator(
    method: Callable[Concatenate[A, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Blocking[A], P], Generator[T, None, None]]:
    def call(self: Blocking[A], /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        return iterate(self._runner, method(self._inner, *args, **kwargs))

    functools.update_wrapper(call, method)
    return call


def iterate(runner: LoopRunner, items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """Once `items` is dropped, it is closed by the loop that ran it."""
    while True:
        try:
            item = runner.run(items.__anext__)
        except StopAsyncIteration:
            return
        yield item


@contextlib.contextmanager
def entered(runner: LoopRunner, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
    """Be inside an async context manager. However the block is left, Ctrl-C at any moment included, it is exited."""
    host, process = _Host(manager), os.getpid()
    try:
        yield runner.run(host.enter)
        if os.getpid() == process and not host.is_over:  # What a forked child inherits is still its parent's.
            runner.run(host.leave)
    except BaseException:
        if os.getpid() == process:
            with contextlib.suppress(Error):
                runner.run(host.abort)
        raise


class _Host(Generic[T]):
    """One task that stays inside the context manager."""

    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._manager = manager
        self._leaving = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def is_over(self) -> bool:
        """Closing the client has exited the context manager already."""
        return self._task is not None and self._task.cancelled()

    async def enter(self) -> T:
        value: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._stay(value))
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

    async def _stay(self, value: "asyncio.Future[T]") -> None:
        async with self._manager as inside:
            value.set_result(inside)
            await self._leaving.wait()

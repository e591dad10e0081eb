"""Runs the async client on a thread of its own, and turns its methods into blocking ones with the same types."""

import asyncio
import concurrent.futures
import functools
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Concatenate, Generic, ParamSpec, TypeVar

from statemachine.kernel.errors import Error

A = TypeVar("A")
P = ParamSpec("P")
T = TypeVar("T")


class LoopThread:
    def __init__(self) -> None:
        self._started: concurrent.futures.Future[asyncio.AbstractEventLoop] = concurrent.futures.Future()
        self._stopping = asyncio.Event()
        self._guard = threading.Lock()
        self.closed = False
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(),), name="statemachine", daemon=True)
        self._thread.start()
        self._loop = self._started.result()

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Wait for `work`. If the wait is interrupted, as by Ctrl-C, the work is cancelled."""

        async def start() -> T:
            return await work()

        with self._guard:
            if self.closed:
                raise Error("the client is closed")
            future = asyncio.run_coroutine_threadsafe(start(), self._loop)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise Error("the client was closed") from None
        finally:
            future.cancel()

    def close(self) -> None:
        with self._guard:
            if not self.closed:
                self.closed = True
                self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    async def _serve(self) -> None:
        self._started.set_result(asyncio.get_running_loop())
        await self._stopping.wait()


class Blocking(Generic[A]):
    """A blocking face for an async object."""

    def __init__(self, thread: LoopThread, inner: A) -> None:
        self._thread, self._inner = thread, inner


def blocking(method: Callable[Concatenate[A, P], Awaitable[T]]) -> Callable[Concatenate[Blocking[A], P], T]:
    def call(self: Blocking[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._thread.run(lambda: method(self._inner, *args, **kwargs))

    functools.update_wrapper(call, method)
    return call


def blocking_iterator(
    method: Callable[Concatenate[A, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Blocking[A], P], Generator[T, None, None]]:
    def iterate(self: Blocking[A], /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        items = method(self._inner, *args, **kwargs)  # Once dropped, it is closed by the loop that ran it.
        while True:
            try:
                item = self._thread.run(items.__anext__)
            except StopAsyncIteration:
                return
            yield item

    functools.update_wrapper(iterate, method)
    return iterate

"""Crossing between threads and loops: a loop on a thread of its own, and blocking calls into a loop."""

import asyncio
import concurrent.futures
import os
import queue
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

from statemachine.kernel.errors import Error

T = TypeVar("T")


class LoopRunner(Protocol):
    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Wait for `work`, which is done on a loop."""


class ClosableLoopRunner(LoopRunner, Protocol):
    @property
    def is_running(self) -> bool: ...
    def close(self) -> None: ...


class DaemonThreads(concurrent.futures.ThreadPoolExecutor):
    """A new thread for each piece of work. Unlike a pool's, they neither stop with the main thread nor hold it up."""

    def __init__(self) -> None:
        super().__init__(max_workers=1)
        self._started: list[threading.Thread] = []

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        self._started = [*filter(threading.Thread.is_alive, self._started)]
        self._started.append(threading.Thread(target=work, name="statemachine", daemon=True))
        self._started[-1].start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for thread in self._started if wait else ():
            thread.join()


class Worker:
    """One daemon thread that does the work that it is given, in order. Unlike a pool, it outlasts the main thread."""

    def __init__(self, name: str) -> None:
        self._queue: queue.SimpleQueue[tuple[concurrent.futures.Future[Any], Callable[..., Any], Any] | None]
        self._queue = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def submit(self, function: Callable[..., T], *args: object) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()
        self._queue.put((future, function, args))
        return future

    def close(self) -> None:
        """Wait until all the work has been done."""
        self._queue.put(None)
        self._thread.join()

    def _serve(self) -> None:
        for future, function, args in iter(self._queue.get, None):
            try:
                future.set_result(function(*args))
            except BaseException as error:
                future.set_exception(error)


class Portal:
    """Lets other threads run work on a loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._guard = threading.Lock()
        self._closed = False

    def start(self, work: Callable[[], Awaitable[T]]) -> concurrent.futures.Future[T]:
        async def call() -> T:
            return await work()

        with self._guard:
            if self._closed or self._loop.is_closed():
                raise Error("the client is closed")
            return asyncio.run_coroutine_threadsafe(call(), self._loop)

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """If the wait is interrupted, as by Ctrl-C, the work is cancelled."""
        if asyncio._get_running_loop() is self._loop:
            raise Error("an async hook cannot make a blocking call: it would wait for its own loop")
        future = self.start(work)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise Error("the client was closed") from None
        finally:
            future.cancel()

    def close(self, last: Callable[[], object]) -> None:
        """Take no more work, and have the loop call `last` after all that it has been given."""
        with self._guard:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(last)


class LoopThread:
    """A loop on its own thread, started on first use. A forked child starts another, and leaves its parent's alone."""

    def __init__(self) -> None:
        self._closed = False
        self._by_process: dict[int, _Running] = {}

    @property
    def is_running(self) -> bool:
        return not self._closed and os.getpid() in self._by_process

    def start(self, work: Callable[[], Awaitable[T]]) -> concurrent.futures.Future[T]:
        return self._portal().start(work)

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        return self._portal().run(work)

    def close(self) -> None:
        self._closed = True
        if running := self._by_process.get(os.getpid()):
            running.stop()

    def _portal(self) -> Portal:
        if self._closed:
            raise Error("the client is closed")
        running = self._by_process.get(os.getpid()) or self._by_process.setdefault(os.getpid(), _Running())
        return running.portal()


class _Running:
    def __init__(self) -> None:
        self._opened: concurrent.futures.Future[Portal] = concurrent.futures.Future()
        self._stopping = asyncio.Event()
        self._guard = threading.Lock()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="statemachine", daemon=True)

    def portal(self) -> Portal:
        if not self._opened.done():
            with self._guard:
                if self._thread.ident is None:
                    self._thread.start()
        return self._opened.result()

    def stop(self) -> None:
        self.portal().close(self._stopping.set)
        self._thread.join()

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(DaemonThreads())
        self._opened.set_result(Portal(loop))
        await self._stopping.wait()

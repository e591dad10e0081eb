"""Bridges between threads and event loops: daemon threads for blocking work, and blocking calls into a loop."""

import asyncio
import concurrent.futures
import os
import queue
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol, TypeVar

from statemachine.kernel.errors import Error

T = TypeVar("T")


class LoopRunner(Protocol):
    """Something that lets blocking code run a coroutine on an event loop in another thread."""

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` on the loop, block until it has finished, and return its result."""


class ClosableLoopRunner(LoopRunner, Protocol):
    """A `LoopRunner` that owns its loop, and can stop it."""

    @property
    def is_running(self) -> bool: ...
    def close(self) -> None: ...


def _with_future(function: Callable[[], T]) -> tuple[concurrent.futures.Future[T], Callable[[], None]]:
    """Return a future that cannot be cancelled, and a callable that runs `function` and gives the future its result."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    return future, work


class DaemonThreads(concurrent.futures.ThreadPoolExecutor):
    """An executor that starts a new daemon thread for each call.

    Unlike a thread pool, it keeps working while the interpreter shuts down, and does not delay the process's exit.
    """

    def __init__(self) -> None:
        super().__init__(max_workers=1)
        self._started: list[threading.Thread] = []

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        future, work = _with_future(partial(fn, *args, **kwargs))
        self._started = [*filter(threading.Thread.is_alive, self._started)]
        self._started.append(threading.Thread(target=work, name="statemachine", daemon=True))
        self._started[-1].start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for thread in self._started if wait else ():
            thread.join()


class Worker:
    """One daemon thread that runs calls in the order given. Unlike a pool, it works during interpreter shutdown."""

    def __init__(self, name: str) -> None:
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def submit(self, function: Callable[..., T], *args: object) -> concurrent.futures.Future[T]:
        future, work = _with_future(partial(function, *args))
        self._queue.put(work)
        return future

    def close(self) -> None:
        """Wait until every submitted call has finished, and stop the thread."""
        self._queue.put(None)
        self._thread.join()

    def _serve(self) -> None:
        for work in iter(self._queue.get, None):
            work()


class Portal:
    """Lets other threads run coroutines on an existing event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._lock = threading.Lock()
        self._closed = False

    def start(self, work: Callable[[], Awaitable[T]]) -> concurrent.futures.Future[T]:
        """Schedule `work` on the loop, and return a future for its result."""

        async def call() -> T:
            return await work()

        with self._lock:
            if self._closed or self._loop.is_closed():
                raise Error("the client is closed", code="client_closed")
            return asyncio.run_coroutine_threadsafe(call(), self._loop)

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` on the loop and block for its result. If the wait is interrupted, as by Ctrl-C, cancel it."""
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
        """Refuse further work, and have the loop call `last` after it has started the work that it was given."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(last)


class LoopThread:
    """An event loop on its own thread, started on first use. A forked child starts a loop of its own."""

    def __init__(self) -> None:
        self._closed = False
        self._by_process: dict[int, _ProcessLoop] = {}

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
            raise Error("the client is closed", code="client_closed")
        running = self._by_process.get(os.getpid()) or self._by_process.setdefault(os.getpid(), _ProcessLoop())
        return running.portal()


class _ProcessLoop:
    """The thread and the event loop that a `LoopThread` has in one process."""

    def __init__(self) -> None:
        self._opened: concurrent.futures.Future[Portal] = concurrent.futures.Future()
        self._stopping = asyncio.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="statemachine", daemon=True)

    def portal(self) -> Portal:
        if not self._opened.done():
            with self._lock:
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

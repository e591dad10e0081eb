"""Bridges between threads and event loops: daemon threads for blocking work, and blocking calls into a loop."""

import asyncio
import concurrent.futures
import contextlib
import os
import queue
import sys
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Protocol, TypeVar

from statemachine.kernel.errors import Error
from statemachine.runtime import green, shutdown

T = TypeVar("T")

_main_hubs: dict[asyncio.AbstractEventLoop, green.MainHub] = {}
"""Under gevent, the hub in which each of the library's loops runs the program's hooks."""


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
    future: concurrent.futures.Future[T] = green.Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        shutdown.takes_part.set(True)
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
        self._started: list[green.NativeThread] = []

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        future, work = _with_future(partial(fn, *args, **kwargs))
        self._started = [*filter(green.NativeThread.is_alive, self._started), green.NativeThread(work, "statemachine")]
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for thread in self._started if wait else ():
            thread.join()


class HookThreads(DaemonThreads):
    """An executor for the program's own blocking code. Under gevent, it runs in a greenlet of the main thread."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        if (hub := _main_hubs.get(asyncio.get_running_loop())) is None:
            return super().submit(fn, *args, **kwargs)
        future, work = _with_future(partial(fn, *args, **kwargs))
        hub.spawn(work)
        return future


class Worker:
    """One daemon thread that runs calls in the order given. Unlike a pool, it works during interpreter shutdown."""

    def __init__(self, name: str) -> None:
        self._new_queue = green.original("queue", "SimpleQueue")
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = self._new_queue()
        self._thread = green.NativeThread(self._serve, name)

    def submit(self, function: Callable[..., T], *args: object) -> concurrent.futures.Future[T]:
        future, work = _with_future(partial(function, *args))
        self._queue.put(work)
        return future

    def run_within(self, timeout: float, function: Callable[[], None]) -> concurrent.futures.Future[None] | None:
        """Run a function, and block until it ends. If it takes longer than `timeout`, return a future of its end.

        A call that ends in time makes no future, because a future adds noticeably to a sync of a fast disk.
        """
        outcome: queue.SimpleQueue[BaseException | None] = self._new_queue()

        def work() -> None:
            try:
                function()
            except BaseException as error:
                outcome.put(error)
            else:
                outcome.put(None)

        def await_outcome(timeout: float | None = None) -> None:
            if error := outcome.get(timeout=timeout):
                raise error

        self._queue.put(work)
        try:
            await_outcome(timeout)
        except queue.Empty:
            return self.submit(await_outcome)
        return None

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
        self._lock = green.native_lock()
        self._closed = False

    def start(self, work: Callable[[], Awaitable[T]]) -> concurrent.futures.Future[T]:
        """Schedule `work` on the loop, and return a future for its result."""

        future: green.Future[T] = green.Future()
        _check_not_finalizing()
        with self._lock:
            if self._closed or self._loop.is_closed():
                raise Error("the client is closed", code="client_closed")
            self._loop.call_soon_threadsafe(self._begin, work, future)
        return future

    def _begin(self, work: Callable[[], Awaitable[T]], future: concurrent.futures.Future[T]) -> None:
        """Run `work` in a task that gives the future its outcome, and is cancelled with it."""

        async def call() -> T:
            return await work()

        def finish(_: object) -> None:
            with contextlib.suppress(concurrent.futures.InvalidStateError):  # The caller has stopped waiting.
                if task.cancelled():
                    future.cancel()
                elif (error := task.exception()) is not None:
                    future.set_exception(error)
                else:
                    future.set_result(task.result())

        def cancel(_: object) -> None:
            if future.cancelled() and not self._loop.is_closed():
                self._loop.call_soon_threadsafe(task.cancel)

        task = self._loop.create_task(call())
        task.add_done_callback(finish)
        future.add_done_callback(cancel)

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` on the loop and block for its result. If the wait is interrupted, as by Ctrl-C, cancel it."""
        if asyncio._get_running_loop() is self._loop:
            raise Error("an async hook cannot make a blocking call: it would wait for its own loop")
        shutdown.freeze_if_exiting()
        future = self.start(work)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise Error("the client was closed") from None
        finally:
            future.cancel()
            shutdown.freeze_if_exiting()

    def close(self, last: Callable[[], object]) -> None:
        """Refuse further work, and have the loop call `last` after it has started the work that it was given."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(last)


def _check_not_finalizing() -> None:
    if sys.is_finalizing():
        raise Error("the client is closed, because the interpreter is shutting down", code="client_closed")


class LoopThread:
    """An event loop on its own thread, started on first use. A forked child starts a loop of its own."""

    def __init__(self) -> None:
        self._closed = False
        self._by_process: dict[int, _ProcessLoop] = {}
        self._at_exit: Mapping[shutdown.Stage, Callable[[], Awaitable[None]]] = {}

    @property
    def is_running(self) -> bool:
        return not self._closed and os.getpid() in self._by_process and not sys.is_finalizing()

    def at_exit(self, steps: Mapping[shutdown.Stage, Callable[[], Awaitable[None]]]) -> None:
        """Run these steps on the loop if it is still running when the interpreter exits."""
        self._at_exit = steps
        if self.is_running:
            started: dict[shutdown.Stage, shutdown.Step] = {at: partial(self.start, step) for at, step in steps.items()}
            shutdown.register(self, started | {shutdown.LOOPS: self._by_process[os.getpid()].begin_stop})

    def start(self, work: Callable[[], Awaitable[T]]) -> concurrent.futures.Future[T]:
        return self._portal().start(work)

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        return self._portal().run(work)

    def close(self) -> None:
        self._closed = True
        if not sys.is_finalizing() and (running := self._by_process.get(os.getpid())):
            shutdown.unregister(self)
            running.stop()

    def _portal(self) -> Portal:
        _check_not_finalizing()
        if self._closed:
            raise Error("the client is closed", code="client_closed")
        if (running := self._by_process.get(os.getpid())) is None:
            running = self._by_process.setdefault(os.getpid(), _ProcessLoop())
            self.at_exit(self._at_exit)
        return running.portal()


class _ProcessLoop:
    """The thread and the event loop that a `LoopThread` has in one process."""

    def __init__(self) -> None:
        self._opened: green.Future[Portal] = green.Future()
        self._ended: green.Future[None] = green.Future()
        self._stopping = asyncio.Event()
        self._lock = green.native_lock()
        self._thread: green.NativeThread | None = None

    def portal(self) -> Portal:
        if not self._opened.done():
            with self._lock:
                if self._thread is None:
                    self._thread = green.NativeThread(partial(self._run, green.MainHub.current()), "statemachine")
        return self._opened.result()

    def begin_stop(self) -> green.Future[None]:
        self.portal().close(self._stopping.set)
        return self._ended

    def stop(self) -> None:
        self.begin_stop()
        with self._lock:
            thread = self._thread
        if thread:
            thread.join()

    def _run(self, hub: green.MainHub | None) -> None:
        with contextlib.ExitStack() as after:
            after.callback(self._ended.set_result, None)
            asyncio.run(self._serve(hub, after))

    async def _serve(self, hub: green.MainHub | None, after: contextlib.ExitStack) -> None:
        loop = asyncio.get_running_loop()
        if hub:
            _main_hubs[loop] = hub
            after.callback(lambda: _main_hubs.pop(loop).close())
        loop.set_default_executor(DaemonThreads())
        self._opened.set_result(Portal(loop))
        await self._stopping.wait()

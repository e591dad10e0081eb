"""Virtual time, and an asyncio loop for each simulated process. Only a blocking hook makes it wait in real time."""

import asyncio
import contextvars
import heapq
import itertools
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from statemachine.runtime.threads import Portal

T = TypeVar("T")

_CALLBACK_COST = 2e-6
"""Time moves with each callback, so that a loop that never sleeps still reaches its deadline."""
_THREAD_DELAY = 0.002
_BUSY_THREAD_TIMEOUT, _IDLE_THREAD_TIMEOUT = 0.02, 0.00001


class _Callback:
    __slots__ = ("args", "context", "due", "function", "loop")

    def __init__(
        self, loop: "Loop", due: float, function: Callable[..., object], args: tuple[Any, ...], context: Any
    ) -> None:
        self.loop, self.due, self.args = loop, due, args
        self.function: Callable[..., object] | None = function
        self.context: contextvars.Context = context or contextvars.copy_context()

    def cancel(self) -> None:
        self.function, self.args = None, ()

    def when(self) -> float:
        return self.due


class World:
    def __init__(self) -> None:
        self.now = 0.0
        self.errors: list[BaseException] = []
        """What was raised with nobody to catch it. `run` raises the first."""
        self._ready: deque[_Callback] = deque()
        self._timers: list[tuple[float, int, _Callback]] = []
        self._order = itertools.count()
        self.trace = 0
        """A hash of when each timer was due. Two runs that differ at all soon differ in this."""
        self.threads = 0
        self.thread_spoke, self.thread_timeout = threading.Event(), 0.0
        self.driver: int | None = None
        """The thread that is in `run`."""
        self.loop = Loop(self)
        """For what is outside every process, such as the network."""

    def run(self, seconds: float, until: Callable[[], object] | None = None) -> bool:
        """Run for `seconds`, or until the condition holds with nothing ready to run. Returns whether it holds."""
        end, ready = self.now + seconds, self._ready
        self.driver = threading.get_ident()
        try:
            while self.now < end and not self.errors:
                if ready:
                    self.now += _CALLBACK_COST
                    ready.popleft().loop.dispatch()
                elif self.threads and self._give_threads_time():
                    continue
                elif until is not None and until():
                    return True
                elif self._timers and self._timers[0][0] <= end:
                    due, _, callback = heapq.heappop(self._timers)
                    if callback.function is not None:
                        self.now = max(self.now, due)
                        self.trace = hash((self.trace, due))
                        callback.loop.enqueue(callback)
                else:
                    self.now = end
        finally:
            self.driver = None
            asyncio._set_running_loop(None)
        if self.errors:
            raise self.errors.pop(0)
        return bool(until and until())

    def _give_threads_time(self) -> bool:
        """A blocking hook runs on a real thread. Wait a real moment for it, longer if it has just been given work."""
        timeout, self.thread_timeout = self.thread_timeout, _IDLE_THREAD_TIMEOUT
        self.thread_spoke.wait(timeout)
        self.thread_spoke.clear()
        return bool(self._ready)

    def schedule(self, callback: _Callback) -> None:
        heapq.heappush(self._timers, (callback.due - callback.loop.offset, next(self._order), callback))

    def reschedule(self) -> None:
        """A loop's clock has jumped."""
        self._timers = sorted((call.due - call.loop.offset, order, call) for _, order, call in self._timers)


# The stubs call every method of a loop abstract. Those for sockets and subprocesses have no meaning here.
_AbstractLoop: Any = asyncio.AbstractEventLoop


class Loop(_AbstractLoop):  # type: ignore[misc]
    """One process. It has its own monotonic clock, and can be paused or killed."""

    def __init__(self, world: World, offset: float = 1000.0) -> None:
        self.world, self.offset = world, offset
        self.paused = False
        self._queue: deque[_Callback] = deque()
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._thread_work: dict[asyncio.Future[Any], None] = {}
        self._dead = False

    def enqueue(self, callback: _Callback) -> None:
        self._queue.append(callback)
        self.world._ready.append(callback)

    def dispatch(self) -> None:
        if self.paused or not self._queue:
            return
        callback = self._queue.popleft()
        if callback.function is not None:
            asyncio._set_running_loop(self)
            try:
                callback.context.run(callback.function, *callback.args)
            except Exception as error:
                self.call_exception_handler({"exception": error})

    def call(self, function: Callable[..., T], *args: object) -> T:
        """Call a function as if this process had."""
        before = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            return function(*args)
        finally:
            asyncio._set_running_loop(before)

    def complete(self, work: Coroutine[Any, Any, T], timeout: float = 60) -> T:
        """Run the world until `work` is done."""
        task: asyncio.Task[T] = self.create_task(work)
        if not self.world.run(timeout, task.done):
            raise TimeoutError(f"not done after {timeout} simulated seconds")
        return task.result()

    def run_work(self, work: Callable[[], Awaitable[T]], timeout: float) -> T:
        """As `complete`, for the thread that drives the world. A hook's thread waits while that one does."""

        async def call() -> T:
            return await work()

        return self.complete(call(), timeout) if self.world.driver is None else Portal(self).run(work)

    def resume(self) -> None:
        self.paused = False
        self.world._ready.extend(self._queue)

    def jump(self, seconds: float) -> None:
        self.offset += seconds
        self.world.reschedule()

    def kill(self) -> None:
        """Unwind every task now, so that no clean-up runs later, at a time that the garbage collector picks."""
        self._dead, self.paused = True, False
        before = asyncio._get_running_loop()
        while self._tasks:
            for work in (*self._tasks, *self._thread_work):
                work.cancel()
            while self._queue:
                self.dispatch()
            if self._tasks and self.world.threads:  # A blocking hook is in its teardown.
                self.world.thread_spoke.wait(_BUSY_THREAD_TIMEOUT)
                self.world.thread_spoke.clear()
        asyncio._set_running_loop(before)

    # What asyncio asks of a loop

    def time(self) -> float:
        return self.world.now + self.offset

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> Any:
        handle = _Callback(self, 0, callback, args, context)
        self.enqueue(handle)
        return handle

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Any = None) -> Any:
        handle = self.call_soon(callback, *args, context=context)
        self.world.thread_timeout = _BUSY_THREAD_TIMEOUT
        self.world.thread_spoke.set()
        return handle

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        handle = _Callback(self, when, callback, args, context)
        self.world.schedule(handle)
        return handle

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def create_future(self) -> "asyncio.Future[Any]":
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> "asyncio.Task[Any]":
        task: asyncio.Task[Any] = asyncio.Task(coro, loop=self, **options)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> "asyncio.Future[Any]":
        if executor is not None:
            return self._run_on_a_real_thread(executor, func, *args)
        done = self.create_future()
        self._thread_work[done] = None

        def work() -> None:
            del self._thread_work[done]
            if not done.done():
                try:
                    done.set_result(func(*args))
                except Exception as error:
                    done.set_exception(error)

        self.call_later(_THREAD_DELAY, work)
        return done

    def _run_on_a_real_thread(self, executor: Any, func: Any, *args: Any) -> "asyncio.Future[Any]":
        def count(more: int) -> None:
            self.world.threads += more

        count(+1)
        self.world.thread_timeout = _BUSY_THREAD_TIMEOUT
        done: asyncio.Future[Any] = asyncio.wrap_future(executor.submit(func, *args), loop=self)
        done.add_done_callback(lambda _: count(-1))
        return done

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self._dead:
            self.world.errors.append(context.get("exception") or RuntimeError(context["message"]))

    def get_debug(self) -> bool:
        return False

    def is_closed(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

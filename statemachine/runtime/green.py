"""Threads, locks and waits that work the same whether or not gevent has monkey-patched the process.

gevent turns threads into greenlets of one thread, and asyncio allows only one running loop in a thread. So the library
keeps its event loops on native threads, where a busy greenlet cannot delay a renewal either. A greenlet waits for such
a thread through its hub, which lets the other greenlets run. gevent is used only if the program has imported it.
"""

import concurrent.futures
import contextlib
import contextvars
import importlib
import os
import queue
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
_Inbox: TypeAlias = "queue.SimpleQueue[tuple[Callable[[], object], Event]]"


def is_patched() -> bool:
    """Return whether gevent has replaced this process's threads with greenlets."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def original(module: str, name: str) -> Any:
    """Return an attribute of a standard module as it was before any monkey-patching."""
    if is_patched():
        return sys.modules["gevent.monkey"].get_original(module, name)
    return getattr(importlib.import_module(module), name)


def native_lock() -> threading.RLock:
    """Return a re-entrant lock that excludes native threads. Its holder must not wait for anything."""
    lock: threading.RLock = original("_thread", "RLock")()
    return lock


class Event(threading.Event):
    """An event that any native thread may set, and whose `wait` blocks only the calling greenlet."""

    def __init__(self) -> None:
        self._flag, self._guard = False, native_lock()
        self._wakers: list[Callable[[], object]] = []

    def is_set(self) -> bool:
        return self._flag

    def clear(self) -> None:
        self._flag = False

    def set(self) -> None:
        with self._guard:
            self._flag = True
            while self._wakers:
                self._wakers.pop()()

    def wait(self, timeout: float | None = None) -> bool:
        if self._flag:
            return True
        if not is_patched():
            (gate := threading.Lock()).acquire()
            self._block(gate.release, lambda: gate.acquire(timeout=-1 if timeout is None else max(0, timeout)))
            return self._flag
        woken = importlib.import_module("gevent.event").Event()
        with contextlib.closing(sys.modules["gevent"].get_hub().loop.async_()) as watcher:
            watcher.start(woken.set)
            self._block(watcher.send, lambda: woken.wait(timeout))
        return self._flag

    def _block(self, wake: Callable[[], object], sleep: Callable[[], object]) -> None:
        try:
            with self._guard:
                self._wakers.append(wake)
            if not self._flag:
                sleep()
        finally:
            with self._guard, contextlib.suppress(ValueError):
                self._wakers.remove(wake)


class Future(concurrent.futures.Future[T]):
    """A future that any native thread may complete, and whose `result` blocks only the calling greenlet."""

    def __init__(self) -> None:
        super().__init__()
        if is_patched():
            self._condition = threading.Condition(native_lock())

    def result(self, timeout: float | None = None) -> T:
        if is_patched() and not self.done():
            done = Event()
            self.add_done_callback(lambda _: done.set())
            if not done.wait(timeout):
                raise TimeoutError
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if is_patched() and not self.done():
            with contextlib.suppress(Exception):
                self.result(timeout)
            if not self.done():
                raise TimeoutError
        return super().exception(timeout)


_idle: dict[int, list[_Inbox]] = defaultdict(list)
"""The inboxes of the native threads that have finished their work under gevent, by process ID."""


def _serve(inbox: _Inbox) -> None:
    """Run one piece of work after another, for ever.

    The thread is reused instead of ended, because greenlet can crash if a thread ends while the interpreter exits.
    """
    while True:
        work, ended = inbox.get()
        try:
            contextvars.Context().run(work)
        except BaseException:
            ended.set()
            raise
        del work
        _idle[os.getpid()].append(inbox)
        ended.set()


class NativeThread:
    """A daemon thread of the operating system, which starts at once."""

    def __init__(self, work: Callable[[], object], name: str) -> None:
        self._thread = None if is_patched() else threading.Thread(target=work, name=name, daemon=True)
        self._ended = Event()
        if self._thread:
            self._thread.start()
            return
        try:
            inbox = _idle[os.getpid()].pop()
        except IndexError:
            inbox = original("queue", "SimpleQueue")()
            original("_thread", "start_new_thread")(_serve, (inbox,))
        inbox.put((work, self._ended))

    def is_alive(self) -> bool:
        return self._thread.is_alive() if self._thread else not self._ended.is_set()

    def join(self) -> None:
        self._thread.join() if self._thread else self._ended.wait()


class MainHub:
    """Lets other native threads start greenlets in the main thread, where the program's own gevent objects work."""

    def __init__(self, hub: Any) -> None:
        self._loop = hub.loop
        self._keep_alive = hub.loop.async_()  # Without a watcher, the hub takes a wait for a hook to be a deadlock.
        self._keep_alive.start(lambda: None)

    @classmethod
    def current(cls) -> "MainHub | None":
        """Return the main thread's hub, if this is the main thread of a patched process."""
        hub = sys.modules["gevent"].get_hub() if is_patched() else None
        return cls(hub) if hub is not None and hub.main_hub else None

    def spawn(self, work: Callable[[], object]) -> None:
        self._loop.run_callback_threadsafe(sys.modules["gevent"].spawn, work)

    def close(self) -> None:
        self._loop.run_callback_threadsafe(self._keep_alive.close)

"""The objects that `cluster.lock` and `cluster.semaphore` return, for `with` blocks or for `acquire` and `release`.

One object may be used again, and by several threads or tasks at once. Each acquisition is a contender of its own.
"""

import asyncio
import functools
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from types import TracebackType
from typing import Any, Generic, ParamSpec, TypeVar

from statemachine.client.api.sessions import AsyncHeld, Held
from statemachine.client.sync import InOwnTask
from statemachine.kernel.errors import Invalid
from statemachine.kernel.public import public

M = TypeVar("M")
P = ParamSpec("P")
T = TypeVar("T")

_guard_against_collection: set[object] = set()
"""The context managers that `acquire` has entered. Collecting one would release a lock that is still in use."""


class _BaseLock(Generic[M]):
    """Remembers which thread or task made each acquisition that has not been released."""

    def __init__(self, attempt: Callable[[], M]) -> None:
        self._attempt = attempt
        self._acquired: list[tuple[object, M]] = []

    def _forget(self, owner: object) -> M:
        """Return the owner's latest acquisition. If it has none, return the oldest that another has made."""
        while acquired := list(self._acquired):
            chosen = next((each for each in reversed(acquired) if each[0] is owner), acquired[0])
            try:
                self._acquired.remove(chosen)
            except ValueError:  # Another thread has just released it.
                continue
            _guard_against_collection.discard(chosen[1])
            return chosen[1]
        raise Invalid("the lock cannot be released, because this object has not acquired it")


@public
class Lock(_BaseLock[AbstractContextManager[Held]]):
    """A lock or a semaphore. Use it in a `with` block or as a decorator, or call `acquire` and `release`."""

    def acquire(self) -> Held:
        """Wait for the lock, and hold it until `release`. Raises `Timeout` after the lock's `timeout`."""
        held = self._enter(manager := self._attempt())
        _guard_against_collection.add(manager)
        return held

    def release(self) -> None:
        """Release the lock. Raises `LockLost` if it was lost while it was held."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Held:
        return self._enter(self._attempt())

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._forget(threading.current_thread()).__exit__(kind, error, trace)

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def locked(*args: P.args, **kwargs: P.kwargs) -> T:
            with self._attempt():
                return function(*args, **kwargs)

        return locked

    def _enter(self, manager: AbstractContextManager[Held]) -> Held:
        held = manager.__enter__()
        self._acquired.append((threading.current_thread(), manager))
        return held


@public
class AsyncLock(_BaseLock[AbstractAsyncContextManager[AsyncHeld]]):
    """A lock or a semaphore. Use it with `async with` or as a decorator, or await `acquire` and `release`."""

    async def acquire(self) -> AsyncHeld:
        """Wait for the lock, and hold it until `release`. Raises `Timeout` after the lock's `timeout`."""
        held = await self._enter(manager := InOwnTask(self._attempt()))
        _guard_against_collection.add(manager)
        return held

    async def release(self) -> None:
        """Release the lock. Raises `LockLost` if it was lost while it was held."""
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> AsyncHeld:
        return await self._enter(self._attempt())

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self._forget(asyncio.current_task()).__aexit__(kind, error, trace)

    def __call__(self, function: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
        @functools.wraps(function)
        async def locked(*args: P.args, **kwargs: P.kwargs) -> T:
            async with self._attempt():
                return await function(*args, **kwargs)

        return locked

    async def _enter(self, manager: AbstractAsyncContextManager[AsyncHeld]) -> AsyncHeld:
        held = await manager.__aenter__()
        self._acquired.append((asyncio.current_task(), manager))
        return held

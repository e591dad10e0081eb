"""The objects that `cluster.lock` and `cluster.semaphore` return, for `with` blocks or for `acquire` and `release`.

One object may be used again, and by several threads or tasks at once. Each acquisition is a contender of its own.
"""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Generic, ParamSpec, TypeVar

from statemachine.client.api.sessions import AsyncHeld, Held
from statemachine.client.sync import InOwnTask
from statemachine.kernel.errors import Invalid
from statemachine.kernel.public import public

M = TypeVar("M")
P = ParamSpec("P")
T = TypeVar("T")
Owner = threading.Thread | asyncio.Task[Any] | None

_guard_against_collection: set[object] = set()
"""The context managers that `acquire` has entered. Collecting one would release a lock that is still in use."""


@dataclass(eq=False)
class _Hold(Generic[M]):
    """An acquisition that has not been released, and the thread or task that asked for it."""

    owner: Owner
    manager: M
    held: object

    @property
    def has_live_owner(self) -> bool:
        owner = self.owner
        return owner.is_alive() if isinstance(owner, threading.Thread) else owner is not None and not owner.done()


class _BaseLock(Generic[M]):
    """Keeps the holds of `with` blocks apart from those of `acquire`, so that neither kind can end the other."""

    def __init__(self, attempt: Callable[[], M]) -> None:
        self._attempt = attempt
        self._blocks: list[_Hold[M]] = []
        self._acquired: list[_Hold[M]] = []

    def _add_acquired(self, hold: _Hold[M]) -> None:
        self._acquired.append(hold)
        _guard_against_collection.add(hold.manager)

    def _take_acquired(self, owner: Owner, held: object) -> M:
        """Remove the hold that is named, or else the owner's latest, or else the only one if its owner has ended."""
        holds = list(self._acquired)
        found = [each for each in holds if (each.owner is owner if held is None else each.held is held)]
        if held is None and not found and len(holds) == 1 and not holds[0].has_live_owner:
            found = holds
        with contextlib.suppress(IndexError, ValueError):  # Another thread may have just released it.
            self._acquired.remove(found[-1])
            _guard_against_collection.discard(found[-1].manager)
            return found[-1].manager
        raise Invalid(
            "the lock cannot be released, because the caller has not acquired it with this object.\n"
            "To release another thread's or task's hold, pass what its `acquire` returned."
        )

    def _take_block(self, owner: Owner) -> M:
        """Remove the owner's latest block. A generator or an exit stack may end its block in another thread or task."""
        blocks = list(self._blocks)
        self._blocks.remove(hold := next((each for each in reversed(blocks) if each.owner is owner), blocks[0]))
        return hold.manager


@public
class Lock(_BaseLock[AbstractContextManager[Held]]):
    """A lock or a semaphore. Use it in a `with` block or as a decorator, or call `acquire` and `release`."""

    def acquire(self) -> Held:
        """Wait for the lock, and hold it until `release`. Raises `Timeout` after the lock's `timeout`."""
        held = (manager := self._attempt()).__enter__()
        self._add_acquired(_Hold(threading.current_thread(), manager, held))
        return held

    def release(self, held: Held | None = None) -> None:
        """Release this thread's latest hold, or the one given. Raises `LockLost` if it was lost while it was held."""
        self._take_acquired(threading.current_thread(), held).__exit__(None, None, None)

    def __enter__(self) -> Held:
        held = (manager := self._attempt()).__enter__()
        self._blocks.append(_Hold(threading.current_thread(), manager, held))
        return held

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._take_block(threading.current_thread()).__exit__(kind, error, trace)

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def locked(*args: P.args, **kwargs: P.kwargs) -> T:
            with self._attempt():
                return function(*args, **kwargs)

        return locked


@public
class AsyncLock(_BaseLock[AbstractAsyncContextManager[AsyncHeld]]):
    """A lock or a semaphore. Use it with `async with` or as a decorator, or await `acquire` and `release`."""

    def acquire(self) -> Coroutine[Any, Any, AsyncHeld]:
        """Wait for the lock, and hold it until `release`. Raises `Timeout` after the lock's `timeout`.

        The hold belongs to the task that calls this, even if another awaits the result, as under `asyncio.wait_for`.
        """
        return self._acquire(_current_task())

    def release(self, held: AsyncHeld | None = None) -> Coroutine[Any, Any, None]:
        """Release this task's latest hold, or the one given. Raises `LockLost` if it was lost while it was held."""
        return self._release(_current_task(), held)

    async def __aenter__(self) -> AsyncHeld:
        held = await (manager := self._attempt()).__aenter__()
        self._blocks.append(_Hold(_current_task(), manager, held))
        return held

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self._take_block(_current_task()).__aexit__(kind, error, trace)

    def __call__(self, function: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
        @functools.wraps(function)
        async def locked(*args: P.args, **kwargs: P.kwargs) -> T:
            async with self._attempt():
                return await function(*args, **kwargs)

        return locked

    async def _acquire(self, owner: Owner) -> AsyncHeld:
        held = await (manager := InOwnTask(self._attempt())).__aenter__()
        self._add_acquired(_Hold(owner, manager, held))
        return held

    async def _release(self, owner: Owner, held: AsyncHeld | None) -> None:
        await self._take_acquired(owner, held).__aexit__(None, None, None)


def _current_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # No event loop is running yet.
        return None

"""`AsyncLockWatch` and `LockWatch`: iterators over the states of one lock, which work as a watch of keys does."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Self

from statemachine.client.api.watch import check_timeout
from statemachine.client.rpc.watches import watch_closed
from statemachine.client.sync import Blocking
from statemachine.kernel.errors import Timeout
from statemachine.kernel.public import public
from statemachine.model.kv.lock_views import LockInfo


@public
class AsyncLockWatch:
    """An async iterator of a lock's states. It starts when it is first read."""

    def __init__(self, name: str, states: AsyncGenerator[LockInfo, None]) -> None:
        self._name = name
        self._states: AsyncGenerator[LockInfo, None] | None = states
        """None once the watch is closed. The event loop closes the generator when nothing refers to it any more."""
        self._reading: asyncio.Future[LockInfo] | None = None
        """The read of the next state, which outlasts a timeout or a cancellation of the caller."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> LockInfo:
        if (state := await self._next(None)) is None:
            raise StopAsyncIteration
        return state

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    async def next(self, timeout: float | None = None) -> LockInfo:
        """Return the next state. After `timeout` seconds without one, raise `Timeout`, and leave the watch open."""
        check_timeout(timeout)
        if (state := await self._next(timeout)) is None:
            raise watch_closed()
        return state

    def close(self) -> None:
        """End the watch, and any loop over it. Any thread may call this."""
        self._states = None
        if reading := self._reading:
            with contextlib.suppress(RuntimeError):  # The loop has closed, and the watch has ended with it.
                reading.get_loop().call_soon_threadsafe(reading.cancel)

    async def _next(self, timeout: float | None) -> LockInfo | None:
        while states := self._states:
            reading = self._reading = self._reading or asyncio.ensure_future(anext(states))
            if self._states is None:  # Another thread closed the watch before it could see this read.
                reading.cancel()
            await asyncio.wait([reading], timeout=timeout)
            if not reading.done():
                raise Timeout(f"the lock {self._name!r} did not change within {timeout:g}s")
            if self._reading is not reading:  # Another reader has taken this state.
                continue
            self._reading = None
            if reading.cancelled() or reading.exception():
                self._states = None
            if not reading.cancelled():
                return reading.result()
        return None


@public
class LockWatch(Blocking[AsyncLockWatch]):
    """The blocking form of `AsyncLockWatch`."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> LockInfo:
        if (state := self._runner.run(lambda: self._inner._next(None))) is None:
            raise StopIteration
        return state

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the watch, and any loop over it. Any thread may call this."""
        self._inner.close()

    # `python -m tests.surface.blocking` writes the rest of this class from `AsyncLockWatch`.

    def next(self, timeout: float | None = None) -> LockInfo:
        """Return the next state. After `timeout` seconds without one, raise `Timeout`, and leave the watch open."""
        return self._runner.run(lambda: self._inner.next(timeout))

"""The queues that `cluster.queue` returns, and the items that are taken from them."""

import contextlib
from collections.abc import AsyncIterator, Iterator

from statemachine.client.api.kv import value_bytes
from statemachine.client.api.sessions import AsyncHeld, AsyncLost, Held, Lost, SessionRenewer
from statemachine.client.recipes.locks import deadline_after, granted, require_upgrade
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.retry import after_write
from statemachine.client.sync import Blocking, entered
from statemachine.kernel.errors import Invalid, LockLost
from statemachine.kernel.public import public
from statemachine.model.kv import locks, queues


@public
class AsyncQueueItem(AsyncHeld):
    """An item that the async client has taken. Like a held lock, it has a `token` and a `lost` event."""

    value: bytes
    attempt: int
    """The number of times that the item has been delivered, counting this one."""
    _is_finished = False

    def __repr__(self) -> str:
        return f"<item of the queue {self.name!r}, token {self.token}>"


@public
class QueueItem(Held):
    """An item that has been taken from a queue. Like a held lock, it has a `token` and a `lost` event."""

    value: bytes
    attempt: int
    """The number of times that the item has been delivered, counting this one."""

    def __repr__(self) -> str:
        return f"<item of the queue {self.name!r}, token {self.token}>"


@public
class AsyncQueue:
    """A work queue of the async client. Each item is delivered at least once, and to one taker at a time."""

    def __init__(self, caller: Caller, renewer: SessionRenewer, name: str, ttl: float) -> None:
        locks.check_name(name, "queue")
        self._caller, self._renewer, self._ttl = caller, renewer, ttl
        self.name = name

    async def put(self, value: bytes | str) -> None:
        """Add an item of at most 1 MiB to the end of the queue. Text is stored as UTF-8."""
        if not isinstance(value, bytes | str):
            raise Invalid(f"a queue's item must be bytes or text, not {type(value).__name__}")
        await require_upgrade(self._caller, self._renewer)
        await self._caller.call(queues.put, self.name, value_bytes(value))

    async def count(self) -> int:
        """Return the number of items that are ready to be taken."""
        await require_upgrade(self._caller, self._renewer)
        return await self._caller.read(queues.count, self.name)

    async def clear(self) -> int:
        """Remove the items that are ready, a few hundred at a time, and return their number. Taken ones stay."""
        await require_upgrade(self._caller, self._renewer)
        caller, total = self._caller.without_request_id(), 0
        removed, up_to = await caller.call(queues.clear, self.name)
        while removed:
            total += removed
            with after_write():
                removed, _ = await caller.call(queues.clear, self.name, up_to)
        return total

    @contextlib.asynccontextmanager
    async def take(self, timeout: float | None = None) -> AsyncIterator[AsyncQueueItem]:
        """Wait for the oldest item, hold it during the block, and then remove it.

        The item returns to the queue if the block raises or this process dies. Raises `Timeout` after `timeout`
        seconds, and 0 tries once. Leaving the block raises `LockLost` if the item has returned meanwhile.
        """
        caller, deadline = self._caller.without_request_id(), deadline_after(timeout)

        async def enqueue(session: str, ttl: int, wait: bool) -> int | None:
            await require_upgrade(caller, self._renewer)
            return await caller.call(queues.take, self.name, session, ttl, wait)

        subject = f"an item of the queue {self.name!r}"
        while True:
            waiting = granted(caller, self._renewer, subject, self._ttl, deadline, timeout, enqueue, awaits_item=True)
            async with waiting as (state, token):
                if (delivery := await caller.read(queues.taken, state.session)) is None or state.is_lost():
                    continue
                item = AsyncQueueItem(state, AsyncLost(state), self.name, token)
                item.value, item.attempt = delivery
                state.awaits_item = False
                yield item
                # The cluster decides, not the local clock: an item that has not gone back need not be done again.
                await caller.call(queues.finish, state.session)
                item._is_finished = True
                return


@public
class Queue(Blocking[AsyncQueue]):
    """A work queue. Each item is delivered at least once, and to one taker at a time."""

    def take(self, timeout: float | None = None) -> contextlib.AbstractContextManager[QueueItem]:
        """Wait for the oldest item, hold it during the block, and then remove it.

        The item returns to the queue if the block raises or this process dies. Raises `Timeout` after `timeout`
        seconds, and 0 tries once. Leaving the block raises `LockLost` if the item has returned meanwhile.
        """
        return self._take(timeout)

    @contextlib.contextmanager
    def _take(self, timeout: float | None) -> Iterator[QueueItem]:
        with entered(self._runner, self._inner.take(timeout)) as taken:
            item = QueueItem(taken._state, Lost(taken._state), taken.name, taken.token)
            item.value, item.attempt = taken.value, taken.attempt
            yield item
        if not taken._is_finished and taken._state.is_lost():
            raise LockLost(f"the client was closed, so the item has gone back to the queue {taken.name!r}")

    # `python -m tests.surface.blocking` writes the rest of this class from `AsyncQueue`.

    def put(self, value: bytes | str) -> None:
        """Add an item of at most 1 MiB to the end of the queue. Text is stored as UTF-8."""
        return self._runner.run(lambda: self._inner.put(value))

    def count(self) -> int:
        """Return the number of items that are ready to be taken."""
        return self._runner.run(lambda: self._inner.count())

    def clear(self) -> int:
        """Remove the items that are ready, a few hundred at a time, and return their number. Taken ones stay."""
        return self._runner.run(lambda: self._inner.clear())

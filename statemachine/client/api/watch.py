"""`AsyncWatch` and `Watch`: iterators over the entries under a prefix, and then over their changes."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from operator import attrgetter
from typing import Self

from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.client.rpc.watches import ChangeMultiplexer, Subscription, watch_closed
from statemachine.kernel.errors import Error, Invalid, Timeout
from statemachine.kernel.public import public
from statemachine.model.kv import keys
from statemachine.model.kv.store import Entry
from statemachine.protocol.types import Change
from statemachine.runtime.threads import LoopRunner

Load = Callable[[], Awaitable[tuple[list[Entry], int]]]
"""A function that returns the entries with which a watch begins, and the revision after which it follows changes."""


@public
class AsyncWatch:
    """An async iterator of changes to keys. It starts when it is entered with `async with`, or first read."""

    def __init__(
        self,
        caller: Caller,
        prefix: str,
        previous: bool,
        load: Load,
        check: Callable[[], Awaitable[None]],
        *,
        exact: bool,
    ) -> None:
        self._caller, self._prefix, self._load, self._check = caller, prefix, load, check
        span = (keys.only if exact else keys.under)(keys.as_bytes(prefix))
        self._subscribe = partial(Subscription, span=span, previous=previous)
        self._changes: deque[Change] = deque()
        self._is_closed = False
        self._run: _Run | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Change:
        if not self._changes and (subscription := self._live_subscription()):
            await subscription.updated.wait()  # Most calls wait for one change, and this costs less than `_wait`.
        while (change := self._take()) is None:
            if not await self._wait(None):
                raise StopAsyncIteration
        return change

    async def __aenter__(self) -> Self:
        if not self._is_closed:
            try:
                if self._run is None:
                    await self._check()
                    if self._is_closed:
                        return self
                subscription = self._subscription(is_patient=False)
                await subscription.updated.until(lambda: subscription.is_started or subscription.error)
                if subscription.error and not subscription.is_started and not self._is_closed:
                    raise subscription.error
            except BaseException:
                self.close()
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    async def next(self, timeout: float | None = None) -> Change:
        """Return the next change. After `timeout` seconds without one, raise `Timeout`, and leave the watch open."""
        check_timeout(timeout)
        while (change := self._take()) is None:
            if not await self._wait(timeout):
                raise watch_closed()
        return change

    def close(self) -> None:
        """End the watch, and any loop over it. Any thread may call this."""
        self._is_closed = True
        if (run := self._run) and run.process == os.getpid():
            with contextlib.suppress(RuntimeError):  # The loop has closed, and the watch has ended with it.
                run.loop.call_soon_threadsafe(run.stop)

    async def aclose(self) -> None:
        """End the watch, as `close` does."""
        self.close()

    def _take(self) -> Change | None:
        """Return a change that has already arrived, or None. Any thread may call this."""
        try:
            return None if self._is_closed else self._changes.popleft()
        except IndexError:
            return None

    async def _wait(self, timeout: float | None) -> bool:
        """Wait until a change has arrived. Return False if the watch is closed, and raise, once, if it has failed."""
        if self._is_closed:
            return False
        subscription = self._subscription(is_patient=True)

        def has_news() -> object:
            subscription.ask_for_more()
            return self._changes or subscription.error or self._is_closed

        if not await subscription.updated.until(has_news, timeout):
            raise Timeout(f"no key under {self._prefix!r} changed within {timeout:g}s")
        if subscription.error and not self._changes and not self._is_closed:
            self.close()
            raise subscription.error
        return not self._is_closed

    def _live_subscription(self) -> Subscription[Change] | None:
        """Return the subscription if it is on the running loop, and is being sent changes."""
        if self._is_closed or (run := self._run) is None or run.loop is not asyncio.get_running_loop():
            return None
        return None if run.subscription.is_paused or run.subscription.error else run.subscription

    def _subscription(self, *, is_patient: bool) -> Subscription[Change]:
        """Return the subscription on the running loop. In a forked child, a new one carries on from the parent's."""
        earlier = self._run
        if earlier and earlier.loop is asyncio.get_running_loop():
            return earlier.subscription
        load = partial(retry, self._load) if is_patient else self._load
        if earlier and earlier.subscription.is_started:
            load = partial(_resume, max([earlier.subscription.position, *map(_revision, self._changes)]))
        else:
            self._changes.clear()
        self._changes = self._changes.copy()
        self._run = _Run(self._caller, partial(self._subscribe, changes=self._changes), load)
        return self._run.subscription


class _Run:
    """The part of a watch that lives on one event loop. It does not refer to the watch, so a dropped watch closes."""

    def __init__(
        self, caller: Caller, subscribe: Callable[[ChangeMultiplexer], Subscription[Change]], load: Load
    ) -> None:
        self.loop, self.process = asyncio.get_running_loop(), os.getpid()
        multiplexer = caller.shared(ChangeMultiplexer)
        self.subscription = subscribe(multiplexer)
        self._loader = caller.spawn(partial(_start, self.subscription, multiplexer.loading, load))
        self._loader.add_done_callback(partial(_on_loaded, self.subscription))

    def stop(self) -> None:
        self._loader.cancel()
        self.subscription.close()


async def _start(subscription: Subscription[Change], loading: asyncio.Semaphore, load: Load) -> None:
    async with loading:
        entries, revision = await load()
    subscription.changes.extend(
        [Change(each.key, each.value, each.revision) for each in sorted(entries, key=_revision)]
    )
    subscription.start(revision)


def _on_loaded(subscription: Subscription[Change], loader: asyncio.Task[None]) -> None:
    if error := Error("the client is closed", code="client_closed") if loader.cancelled() else loader.exception():
        subscription.end(error)


@public
class Watch:
    """The blocking form of `AsyncWatch`. It waits for the client's thread only when no change has arrived yet."""

    def __init__(self, runner: LoopRunner, inner: AsyncWatch) -> None:
        self._runner, self._inner = runner, inner

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Change:
        if (change := self._next(None)) is None:
            raise StopIteration
        return change

    def __enter__(self) -> Self:
        try:
            self._runner.run(self._inner.__aenter__)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def next(self, timeout: float | None = None) -> Change:
        """Return the next change. After `timeout` seconds without one, raise `Timeout`, and leave the watch open."""
        check_timeout(timeout)
        if (change := self._next(timeout)) is None:
            raise watch_closed()
        return change

    def close(self) -> None:
        """End the watch, and any loop over it. Any thread may call this."""
        self._inner.close()

    def _next(self, timeout: float | None) -> Change | None:
        inner = self._inner
        while (change := inner._take()) is None and not inner._is_closed:
            self._runner.run(partial(inner._wait, timeout))
        return change


async def _resume(after: int) -> tuple[list[Entry], int]:
    return [], after


_revision = attrgetter("revision")


def check_timeout(timeout: float | None) -> None:
    if not (timeout is None or (isinstance(timeout, int | float) and timeout >= 0)):
        raise Invalid("a timeout is a number of seconds, from 0 up")

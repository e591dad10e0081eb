"""Runs hooks while this node leads. Starting one is what arranges its teardown."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from itertools import islice, takewhile
from typing import Any

from statemachine.concurrency import running
from statemachine.kernel.commands import Command, P, T
from statemachine.kernel.entries import Proposal
from statemachine.kernel.hooks import Hook
from statemachine.kernel.tables import Index, K, Table
from statemachine.kernel.transaction import SECOND
from statemachine.kernel.views import View
from statemachine.logs import logger
from statemachine.raft.engine import Engine
from statemachine.replica.proposer import Proposer
from statemachine.replica.store import Store

_TICK = 0.95
"""While a deadline is pending, the longest time between two entries."""
_FIRST_TICK = 0.1
"""A term's first ticks come sooner, so that the cluster clock runs even if no term lasts a second."""
_DUE_AT_ONCE = 256
_FIRST_BACK_OFF, _MAX_BACK_OFF = 0.1, 10.0


class Leadership:
    """One term of this node's leadership, as hooks see it."""

    def __init__(self, engine: Engine, store: Store, proposer: Proposer) -> None:
        self._engine, self._store, self._proposer = engine, store, proposer
        self._term = engine.term
        self._loop = asyncio.get_running_loop()
        self._began = self._loop.time()

    @property
    def is_current(self) -> bool:
        return self._engine.leading and self._engine.term == self._term

    @property
    def view(self) -> View:
        return self._store.view

    async def call(self, command: Command[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._proposer.call(self._term, command, *args, **kwargs)

    def changes(self, *tables: Table[Any, Any]) -> AsyncIterator[None]:
        return self._store.changes(*tables)

    async def deadlines(self, index: Index[K, Any]) -> AsyncIterator[tuple[K, ...]]:
        def deadline(row: tuple[K, Any]) -> int:
            entry = index.entry(*row)
            assert entry is not None
            return int(entry[0])

        async for _ in self._store.changes(index.table):
            while first := next(self.view.find(index), None):
                due = takewhile(lambda row: deadline(row) <= self.view.clock, self.view.find(index))
                if keys := tuple(key for key, _ in islice(due, _DUE_AT_ONCE)):
                    yield keys
                    await asyncio.sleep(0)
                else:
                    await self._run_clock_toward(deadline(first))

    async def _run_clock_toward(self, deadline: int) -> None:
        """The cluster clock moves only with entries. Append an empty one if it is time, or else wait a while."""
        idle = self._proposer.idle_time
        tick = min(_TICK, max(_FIRST_TICK, self._loop.time() - self._began - (idle or 0)))
        wait = 0 if idle is None else min(tick, (deadline - self._proposer.clock) / SECOND) - idle
        if wait > 0:
            await asyncio.sleep(wait + 0.001)
        else:
            await self._proposer.submit(Proposal([]), self._term)


async def run_hooks(hooks: Iterable[Hook], engine: Engine, store: Store, proposer: Proposer) -> None:
    while True:
        await engine.role_changed.until(lambda: engine.leading)
        await _lead(hooks, engine, Leadership(engine, store, proposer))


async def _lead(hooks: Iterable[Hook], engine: Engine, leadership: Leadership) -> None:
    async with contextlib.AsyncExitStack() as started:
        for hook in hooks:
            await started.enter_async_context(running(_keep_running(hook, leadership)))
        await engine.role_changed.until(lambda: not leadership.is_current)


async def _keep_running(hook: Hook, leadership: Leadership) -> None:
    back_off = _FIRST_BACK_OFF
    task = asyncio.current_task()
    while leadership.is_current:
        try:
            return await _run(hook, leadership)
        except Exception:
            if task and task.cancelling():
                return logger.exception("a hook's teardown failed", hook=hook.__name__)
            if leadership.is_current:
                logger.exception("a hook crashed, and will be restarted", hook=hook.__name__)
        await asyncio.sleep(back_off)
        back_off = min(2 * back_off, _MAX_BACK_OFF)
    return None


async def _run(hook: Hook, leadership: Leadership) -> None:
    started = hook(leadership)
    if not isinstance(started, AsyncIterator):
        await started
        return
    await anext(started, None)
    try:
        await asyncio.Event().wait()
    finally:
        await anext(started, None)

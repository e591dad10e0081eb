"""Runs apps' `while_leader` hooks while this node leads, and tears them down when it stops leading.

Hooks start in the order of their declaration, once the leader has applied everything that earlier terms committed. They
stop in reverse order, and each teardown finishes before the next begins. A hook that crashes is restarted with
back-off. A hook's proposals carry its term, so a hook that is slow to stop cannot write in a later term.
"""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import islice, takewhile
from typing import Any

from statemachine.client.sync import entered
from statemachine.kernel import SECOND, Index, Table, View
from statemachine.kernel.batch import Proposal
from statemachine.kernel.commands import Command, P, T
from statemachine.kernel.hooks import Hook
from statemachine.kernel.tables import K, entry_in
from statemachine.kernel.transaction import TableChange
from statemachine.kernel.views import FrozenView
from statemachine.model import builtin
from statemachine.model.cluster import nodes
from statemachine.raft.engine import Engine
from statemachine.replica.consensus.fsm import Store
from statemachine.replica.consensus.proposer import Proposer, TermProposer
from statemachine.replica.leader import event_log, schedules
from statemachine.replica.leader.shared_view import SharedView
from statemachine.runtime import green, hook_runner
from statemachine.runtime.concurrency import running
from statemachine.runtime.logs import logger
from statemachine.runtime.pacing import Pacer
from statemachine.runtime.threads import Portal

_TICK = 0.95
"""The most seconds between two log entries while a deadline is pending. Only entries advance the cluster clock."""
_FIRST_TICK = 0.1
"""The most seconds between two log entries at the start of a term, while a deadline is pending.

Only entries advance the cluster clock. This is short, so that the clock runs even if no term lasts a second.
"""
_DUE_AT_ONCE = 256

BUILTIN_APPS = event_log.app, schedules.app, *builtin.APPS
"""The built-in apps whose hooks every leader runs.

The event log and the schedules are added here because they need a logger or time zones, which the model lacks.
"""


class LoopLeadership(TermProposer):
    """The `AsyncLeadership` that async hooks are given for one term."""

    def __init__(self, engine: Engine, store: Store, proposer: Proposer) -> None:
        super().__init__(proposer, engine.term)
        self._engine, self._store = engine, store
        self.node_name = nodes.name_of(store.view, engine.me)
        self._loop = asyncio.get_running_loop()
        self._began = self._loop.time()
        self._pacer = Pacer()

    @property
    def is_current(self) -> bool:
        """Whether this node still leads in this term."""
        return self._engine.leading and self._engine.term == self.term

    @property
    def view(self) -> View:
        return self._store.view

    @property
    def now(self) -> float:
        return self._proposer.wall_clock()

    async def pause(self) -> None:
        await self._pacer.pause()

    def changes(self, *tables: Table[Any, Any]) -> AsyncIterator[None]:
        return self._store.feed.changes(*tables)

    async def changed_keys(self, *tables: Table[Any, Any]) -> AsyncIterator[list[list[Any]]]:
        changed = {table: dict.fromkeys(key for key, _ in self.view.items(table)) for table in tables}

        def record(change: TableChange | None) -> None:
            if change:  # The whole state is never replaced under a leader.
                changed[change.table][change.key] = None

        with self._store.feed.subscription(record, *tables):
            async for _ in self.changes(*tables):
                keys = [list(changed[table]) for table in tables]
                changed.update({table: {} for table in tables})
                yield keys

    async def deadlines(self, index: Index[K, Any]) -> AsyncIterator[tuple[K, ...]]:
        def deadline(row: tuple[K, Any]) -> int:
            entry = entry_in(index, *row)
            assert entry is not None
            return int(entry[0])

        async for _ in self.changes(index.table):
            while first := next(self.view.find(index), None):
                due = takewhile(lambda row: deadline(row) <= self.view.clock, self.view.find(index))
                if keys := tuple(key for key, _ in islice(due, _DUE_AT_ONCE)):
                    yield keys
                    await asyncio.sleep(0)
                else:
                    await self._run_clock_toward(deadline(first))

    async def _run_clock_toward(self, deadline: int) -> None:
        """Advance the cluster clock with an empty entry if one is due, or else sleep until one is."""
        idle = self._proposer.idle_time
        tick = min(_TICK, max(_FIRST_TICK, self._loop.time() - self._began - (idle or 0)))
        wait = 0 if idle is None else min(tick, (deadline - self._proposer.clock) / SECOND) - idle
        if wait > 0:
            await asyncio.sleep(wait + 0.001)
        else:
            await self._proposer.submit(Proposal([]), self.term)


class ThreadLeadership:
    """The `Leadership` that blocking hooks are given for one term. It forwards their calls to the loop."""

    def __init__(self, leadership: LoopLeadership, store: Store) -> None:
        self._leadership, self._store = leadership, store
        self._portal = Portal(asyncio.get_running_loop())
        self.lost = green.Event()

    def call(self, command: Command[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._portal.run(lambda: self._leadership.call(command, *args, **kwargs))

    @contextlib.contextmanager
    def read(self) -> Iterator[View]:
        with entered(self._portal, self._frozen()) as view:
            yield SharedView(view, self._portal)

    @contextlib.asynccontextmanager
    async def _frozen(self) -> AsyncIterator[View]:
        with contextlib.closing(FrozenView(self._store.state)) as view:
            yield view


async def run_hooks(hooks: Iterable[Hook], engine: Engine, store: Store, proposer: Proposer) -> None:
    """Run `hooks` in every term in which this node leads, until cancelled."""
    while True:
        await engine.role_changed.until(lambda: engine.leading)
        await _run_for_one_term(hooks, engine, store, LoopLeadership(engine, store, proposer))


async def _run_for_one_term(hooks: Iterable[Hook], engine: Engine, store: Store, leadership: LoopLeadership) -> None:
    for_threads = ThreadLeadership(leadership, store)
    async with contextlib.AsyncExitStack() as started:
        for hook in hooks:
            argument = leadership if hook_runner.is_async(hook) else for_threads
            await started.enter_async_context(running(_supervise(hook, argument, leadership, for_threads.lost)))
        started.callback(for_threads.lost.set)
        await engine.role_changed.until(lambda: not leadership.is_current)


async def _supervise(hook: Hook, argument: object, leadership: LoopLeadership, lost: threading.Event) -> None:
    """Run one hook, and restart it after a crash for as long as the term lasts."""
    task, name = asyncio.current_task(), hook_runner.name_of(hook)
    assert task is not None
    for pause in hook_runner.restart_delays():
        if not leadership.is_current:
            break
        try:
            await hook_runner.run_hook(hook, argument, lost)
            break
        except Exception:
            if lost.is_set() and task.cancelling():
                logger.exception("a hook's teardown failed", hook=name)
                break
            if leadership.is_current:
                logger.exception("a hook crashed, and will be restarted", hook=name)
        while task.cancelling():  # Before Python 3.13, a TaskGroup that fails may not take back its own cancellation.
            task.uncancel()
        await asyncio.sleep(pause)

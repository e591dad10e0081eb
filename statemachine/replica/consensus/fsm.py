"""This node's copy of the state, as the engine applies it, and the feed of its changes."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from statemachine.kernel import machine
from statemachine.kernel.app import CombinedApp
from statemachine.kernel.batch import Batch, Outcome
from statemachine.kernel.snapshots import Dump, Loader
from statemachine.kernel.state import State
from statemachine.kernel.tables import Table
from statemachine.kernel.transaction import TableChange
from statemachine.kernel.views import View
from statemachine.model import builtin
from statemachine.runtime.concurrency import Signal, settle

_DIGESTS_KEPT = 8192

Listener = Callable[[TableChange | None], None]
"""Told of each write to a table, or with None that the whole state was replaced. It must not raise."""


def _commands_in(batch: Batch) -> Iterable[str]:
    return (call.command for proposal in batch.proposals for call in proposal.calls)


class Store:
    def __init__(self, app: CombinedApp) -> None:
        self.app = app
        self.applied = Signal()
        self._listeners: dict[Table[Any, Any], list[Listener]] = {table: [] for table in app.tables.values()}
        self._changed_at: dict[Table[Any, Any], int] = {}
        self._sleepers: dict[Table[Any, Any], dict[asyncio.Future[None], None]] = {
            table: {} for table in self._listeners
        }
        self._user_commands = {name for name in app.commands if not name.startswith(builtin.PREFIX)}
        self.ran_user_code = False
        self._digests: deque[str] = deque(maxlen=_DIGESTS_KEPT)
        self.adopt(State(app.tables.values()), 0)

    @property
    def size(self) -> int:
        return self.state.size

    @property
    def digest(self) -> str:
        """The digest after the last entry."""
        return self._digests[-1]

    def describe(self, payloads: Iterable[bytes]) -> str:
        """Name the commands in these entries. If some are a user's, the built-in ones are left out."""
        names = {name for payload in payloads for name in _commands_in(machine.decode_batch(payload))}
        return f"the command {' or '.join(sorted(names & self._user_commands or names))}"

    def apply(self, payload: bytes | None) -> list[list[Outcome]]:
        outcomes: list[list[Outcome]] = []
        changes: list[TableChange] = []
        self.ran_user_code = False
        if payload is not None:
            batch = machine.decode_batch(payload)
            outcomes, changes = machine.apply(self.app, self.state, batch)
            self.ran_user_code = bool(self._user_commands) and not self._user_commands.isdisjoint(_commands_in(batch))
        self.index += 1
        self._digests.append(self.state.digest)
        touched: dict[Table[Any, Any], None] = {}
        for change in changes:
            touched[change.table] = None
            for listener in self._listeners[change.table]:
                listener(change)
        self._announce(touched)
        return outcomes

    def dump(self) -> Dump:
        return Dump(self.state)

    def loader(self) -> Loader:
        return Loader(self.app)

    def adopt(self, state: State, index: int) -> None:
        self.state, self.index, self.view = state, index, View(state)
        self._digests.clear()
        self._digests.append(state.digest)
        for listeners in self._listeners.values():
            for listener in listeners:
                listener(None)
        self._announce(state.records)

    async def reach(self, index: int, timeout: float | None = None) -> bool:
        return await self.applied.until(lambda: self.index >= index, timeout)

    def digest_at(self, index: int) -> str | None:
        """The digest after a recent entry."""
        age = self.index - index
        return self._digests[-1 - age] if 0 <= age < len(self._digests) else None

    def listen(self, table: Table[Any, Any], listener: Listener) -> None:
        self._listeners[table].append(listener)

    def unlisten(self, table: Table[Any, Any], listener: Listener) -> None:
        self._listeners[table].remove(listener)

    async def changes(self, *tables: Table[Any, Any]) -> AsyncIterator[None]:
        """Yields at once, and again whenever one of `tables` has changed since the last yield."""

        while True:
            seen = self.index
            yield
            await self.await_change(tables, seen)

    def has_changed(self, tables: tuple[Table[Any, Any], ...], seen: int) -> bool:
        return max(map(self._changed_at.__getitem__, tables), default=seen) > seen

    async def await_change(self, tables: tuple[Table[Any, Any], ...], seen: int) -> None:
        """Until an entry after `seen` has changed one of them. Entries that change none cost the waiter nothing."""
        if self.has_changed(tables, seen):
            return
        woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        for table in tables:
            self._sleepers[table][woken] = None
        try:
            await woken
        finally:
            for table in tables:
                self._sleepers[table].pop(woken, None)

    def _announce(self, tables: Iterable[Table[Any, Any]]) -> None:
        for table in tables:
            self._changed_at[table] = self.index
            for woken in self._sleepers[table]:
                settle(woken, None)
        self.applied.fire()

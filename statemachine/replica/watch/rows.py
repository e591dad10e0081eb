"""Watches of a table's rows.

A `RowWatch` serves a client that follows the rows with one key or index value. It remembers only which rows have
changed, and sends their current records, so a slow client skips versions and costs little.

`watch_table` serves code in the replica's own process. It yields every change to a table, from a bounded backlog.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Generic

from statemachine.kernel import Index, Table
from statemachine.kernel.errors import FellBehind, Invalid, NotFound, Unavailable
from statemachine.kernel.public import public
from statemachine.kernel.records import encode
from statemachine.kernel.tables import K, R, entry_in, index_named
from statemachine.kernel.transaction import TableChange
from statemachine.kernel.views import FrozenView
from statemachine.protocol.requests.store import Rows, Watch
from statemachine.replica.consensus.fsm import Store
from statemachine.runtime.concurrency import Signal

_PAGE_BYTES = 2**20
MAX_BACKLOG = 100_000
_ROWS_PER_TURN = 256


class _Topic:
    """The watches of one table by key, or of one index by value.

    It passes each write to the watches that it concerns.
    """

    def __init__(self, table: Table[Any, Any], index: Index[Any, Any] | None) -> None:
        self.table, self.index = table, index
        self.watchers: dict[object, list[RowWatch]] = {}

    def value(self, key: object, record: object) -> object:
        """Return the key or index value by which a row is watched, or None if it is absent or not in the index."""
        if self.index is None:
            return None if record is None else key
        entry = entry_in(self.index, key, record)
        return entry and entry[0]

    def publish(self, change: TableChange | None) -> None:
        if change is None:
            for watchers in self.watchers.values():
                for watcher in watchers:
                    watcher.invalidate()
            return
        for record in (change.old, change.new):
            for watcher in self.watchers.get(self.value(change.key, record), ()):
                watcher.mark(change.key)


class RowWatch:
    """One client's cursor over the rows that have one key or index value."""

    def __init__(self, store: Store, topic: _Topic, value: str) -> None:
        self._store, self._topic, self._value = store, topic, value
        keys = [value] if topic.index is None else [key for key, _ in store.view.find(topic.index, value)]
        self._dirty: dict[object, None] = dict.fromkeys(keys)
        self._sent: set[object] = set()
        self._opening = True
        self._valid = True
        self._changed = Signal()
        topic.watchers.setdefault(value, []).append(self)

    def close(self) -> None:
        self._topic.watchers[self._value].remove(self)
        if not self._topic.watchers[self._value]:
            del self._topic.watchers[self._value]
        self.invalidate()

    def mark(self, key: object) -> None:
        """Note that a row has changed. A row that came and went before the client saw it is forgotten."""
        if key in self._sent or self._current(key) is not None:
            self._dirty[key] = None
            self._changed.fire()
        else:
            self._dirty.pop(key, None)

    def invalidate(self) -> None:
        """End the watch, so that its client opens a new one."""
        self._valid = False
        self._changed.fire()

    async def next_rows(self) -> Rows:
        """Wait for changes, and return a page of the rows written and deleted. At first, all rows count as written."""
        await self._changed.until(lambda: self._dirty or self._opening or not self._valid)
        if not self._valid:
            raise Unavailable("the watch must be opened again")
        self._opening = False
        rows, size = Rows([], [], more=False), 0
        for key in list(self._dirty):
            if size >= _PAGE_BYTES:
                rows.more = True
                break
            del self._dirty[key]
            if (record := self._current(key)) is None:
                self._sent.discard(key)
                rows.deleted.append(encode(key))
            else:
                self._sent.add(key)
                rows.written.append(encode((key, record)))
                size += len(rows.written[-1])
        return rows

    def _current(self, key: object) -> object:
        record = self._store.view.get(self._topic.table, key)
        return record if self._topic.value(key, record) == self._value else None


class Watches:
    """Opens row watches on a replica. Watches of the same table or index share one subscription to the feed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._topics: dict[tuple[str, str | None], _Topic] = {}

    def open(self, request: Watch) -> RowWatch:
        name = request.table, request.index
        if name not in self._topics:
            table = self._store.app.tables.get(request.table)
            if table is None or (request.index is not None and not index_named(table, request.index)):
                raise NotFound("there is no such table or index to watch")
            self._topics[name] = _Topic(table, index_named(table, request.index) if request.index else None)
            self._store.feed.subscribe(self._topics[name].publish, table)
        return RowWatch(self._store, self._topics[name], request.value)


@public
@dataclass(frozen=True)
class RowChange(Generic[K, R]):
    """One change to a table: the row at `key` was put or, if `record` is None, deleted."""

    key: K
    record: R | None


async def watch_table(store: Store, table: Table[K, R]) -> AsyncGenerator[RowChange[K, R], None]:
    """Yield a table's rows as they are now, and then every change in order. Raise `FellBehind` instead of a gap."""
    if table not in store.state.records:
        raise Invalid(f"{table!r} is not a table of this replica's app")
    backlog: deque[RowChange[K, R]] = deque()
    gap: list[str] = []
    changed = Signal()

    def on_change(change: TableChange | None) -> None:
        if change is None:
            gap.append("this replica was so far behind that it was sent a snapshot")
        elif len(backlog) >= MAX_BACKLOG and not gap:
            gap.append(f"{MAX_BACKLOG:,} changes were waiting to be read")
        elif not gap:
            backlog.append(RowChange(change.key, change.new))
        changed.fire()

    with store.feed.subscription(on_change, table):
        with contextlib.closing(FrozenView(store.state)) as view:
            for number, (key, record) in enumerate(view.items(table), 1):
                yield RowChange(key, record)
                if number % _ROWS_PER_TURN == 0:
                    await asyncio.sleep(0)
        while await changed.until(lambda: backlog or gap) and backlog:
            yield backlog.popleft()
        raise FellBehind(f"the watch of {table.name} would have a gap: {gap[0]}.\nStart a new watch.")

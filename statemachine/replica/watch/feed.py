"""The change feed: the one way in which the parts of a replica learn that the state has changed.

The store publishes each log entry's writes here just after it has applied the entry. Listeners are called at once, in
the order of the writes, and the state that they can read already holds the whole entry. The feed keeps no backlog: a
watcher that needs one keeps and bounds its own. A write costs only the listeners of the table that it changes.

When a snapshot replaces the state, the writes in between are unknown. Every listener is then called with None.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any

from statemachine.kernel import Table
from statemachine.kernel.transaction import TableChange
from statemachine.runtime.concurrency import Signal, settle

Listener = Callable[[TableChange | None], None]
"""A function that is called with each write to a table, or with None if the state was replaced. It must not raise."""

_table_of = attrgetter("table")


class ChangeFeed:
    """Passes each write to the listeners that have subscribed to its table."""

    def __init__(self, tables: Iterable[Table[Any, Any]]) -> None:
        self._listeners: dict[Table[Any, Any], dict[Listener, None]] = {table: {} for table in tables}
        self._changed_at = dict.fromkeys(self._listeners, 0)
        """For each table, the index of the last entry that changed it."""
        self._index = 0
        self.applied = Signal()
        """A signal that fires once for each entry or snapshot, after all of its listeners have been called."""

    def publish(self, index: int, changes: list[TableChange]) -> None:
        """Announce the writes of the entry at `index`."""
        self._index = index
        for table, run in groupby(changes, _table_of):
            self._changed_at[table], listeners = index, self._listeners[table]
            for change in run if listeners else ():
                for listener in [*listeners]:  # A listener may unsubscribe itself.
                    listener(change)
        self.applied.fire()

    def publish_snapshot(self, index: int) -> None:
        """Announce that the whole state has been replaced by the state at `index`."""
        self._changed_at = dict.fromkeys(self._listeners, index)
        for listener in [listener for listeners in self._listeners.values() for listener in listeners]:
            listener(None)
        self.publish(index, [])

    def subscribe(self, listener: Listener, *tables: Table[Any, Any]) -> None:
        """Call `listener` with every later write to one of `tables`."""
        for table in tables:
            self._listeners[table][listener] = None

    @contextlib.contextmanager
    def subscription(self, listener: Listener, *tables: Table[Any, Any]) -> Iterator[None]:
        """Subscribe `listener` to `tables` until the block ends."""
        self.subscribe(listener, *tables)
        try:
            yield
        finally:
            self._unsubscribe(listener, tables)

    def has_changed(self, tables: Iterable[Table[Any, Any]], since: int) -> bool:
        """Return whether an entry after the index `since` has changed one of `tables`."""
        return max(map(self._changed_at.__getitem__, tables), default=since) > since

    async def next_change(self, *tables: Table[Any, Any]) -> None:
        """Wait for the next write to one of `tables`."""
        changed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def wake(_: TableChange | None) -> None:
            self._unsubscribe(wake, tables)  # The entry's other writes then cost this waiter nothing.
            settle(changed, None)

        with self.subscription(wake, *tables):
            await changed

    async def changes(self, *tables: Table[Any, Any]) -> AsyncIterator[None]:
        """Yield at once, and again whenever one of `tables` has changed since the last yield."""
        while True:
            seen = self._index
            yield
            if not self.has_changed(tables, seen):
                await self.next_change(*tables)

    def _unsubscribe(self, listener: Listener, tables: Iterable[Table[Any, Any]]) -> None:
        for table in tables:
            self._listeners[table].pop(listener, None)

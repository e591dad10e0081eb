"""Every change of one table, for a watcher in the replica's own process."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Generic

from statemachine.kernel.errors import FellBehind, Invalid
from statemachine.kernel.public import public
from statemachine.kernel.tables import K, R, Table
from statemachine.kernel.transaction import TableChange
from statemachine.kernel.views import FrozenView
from statemachine.replica.consensus.fsm import Store
from statemachine.runtime.concurrency import Signal

MAX_BACKLOG = 100_000
_ROWS_PER_TURN = 256


@public
@dataclass(frozen=True)
class RowChange(Generic[K, R]):
    """A row was put or, if `record` is None, deleted."""

    key: K
    record: R | None


async def watch_table(store: Store, table: Table[K, R]) -> AsyncGenerator[RowChange[K, R], None]:
    if table not in store.state.records:
        raise Invalid(f"{table!r} is not a table of this replica's app")
    backlog: deque[RowChange[K, R]] = deque()
    gap: list[str] = []
    changed = Signal()

    def note(change: TableChange | None) -> None:
        if change is None:
            gap.append("this replica was so far behind that it was sent a snapshot")
        elif len(backlog) >= MAX_BACKLOG and not gap:
            gap.append(f"{MAX_BACKLOG:,} changes were waiting to be read")
        elif not gap:
            backlog.append(RowChange(change.key, change.new))
        changed.fire()

    with store.feed.subscription(note, table):
        with contextlib.closing(FrozenView(store.state)) as view:
            for number, (key, record) in enumerate(view.items(table), 1):
                yield RowChange(key, record)
                if number % _ROWS_PER_TURN == 0:
                    await asyncio.sleep(0)
        while await changed.until(lambda: backlog or gap) and backlog:
            yield backlog.popleft()
        raise FellBehind(f"the watch of {table.name} would have a gap: {gap[0]}.\nStart a new watch.")

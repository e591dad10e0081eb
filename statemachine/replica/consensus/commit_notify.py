"""Decides how soon the leader tells its followers that an entry has committed.

A notice of its own costs a round of messages, while the next entry or heartbeat carries the commit index for free. So a
notice is sent early only if a client of some follower is likely to be waiting for the change.
"""

import math

from statemachine.kernel.transaction import TableChange
from statemachine.model import builtin
from statemachine.raft.engine import COMMIT_NOTICE
from statemachine.replica.consensus.fsm import Store


class CommitNotifier:
    """Tracks which tables have changed, to choose the delay of the next commit notice."""

    def __init__(self, store: Store) -> None:
        self._store, self._asked_at, self._is_awaited = store, 0, False
        self._watched = tuple(table for table in store.app.tables.values() if table not in builtin.UNWATCHED)
        store.feed.subscribe(self._on_change, *builtin.AWAITED)

    def delay(self) -> float:
        """Return how many seconds the notice may wait, given the entries that were applied since the last call."""
        is_awaited, is_watched = self._is_awaited, self._store.feed.has_changed(self._watched, self._asked_at)
        self._asked_at, self._is_awaited = self._store.index, False
        return 0 if is_awaited else COMMIT_NOTICE if is_watched else math.inf

    def _on_change(self, change: TableChange | None) -> None:
        self._is_awaited |= bool(change and change.old and change.new)

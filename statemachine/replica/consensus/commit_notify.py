"""How soon followers are told of a commit. Telling them costs a round of messages, and the next entry does it free."""

import math

from statemachine.kernel.transaction import TableChange
from statemachine.model import builtin
from statemachine.raft.engine import COMMIT_NOTICE
from statemachine.replica.consensus.fsm import Store


class CommitNotifier:
    def __init__(self, store: Store) -> None:
        self._store, self._asked_at, self._is_awaited = store, 0, False
        self._watched = tuple(table for table in store.app.tables.values() if table not in builtin.UNWATCHED)
        store.feed.subscribe(self._note, *builtin.AWAITED)

    def delay(self) -> float:
        """For all that has been applied since the last call."""
        is_awaited, is_watched = self._is_awaited, self._store.feed.has_changed(self._watched, self._asked_at)
        self._asked_at, self._is_awaited = self._store.index, False
        return 0 if is_awaited else COMMIT_NOTICE if is_watched else math.inf

    def _note(self, change: TableChange | None) -> None:
        self._is_awaited |= bool(change and change.old and change.new)

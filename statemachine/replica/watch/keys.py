"""Serves watches and scans of the key-value store.

A client first scans the keys as they are at one revision, and then repeatedly asks for the changes after the last
revision that it has seen. Each replica keeps one bounded history of recent changes for all of its watchers, so a slow
watcher costs it nothing. A watcher that asks for changes that have been dropped gets `FellBehind`, and never a gap.
"""

from collections import deque
from itertools import takewhile

from statemachine.kernel import transaction
from statemachine.kernel.errors import FellBehind
from statemachine.kernel.views import FrozenView
from statemachine.model.kv import store as kv
from statemachine.protocol.requests.store import Changes, Entries, NextChanges, Scan
from statemachine.protocol.types import Change
from statemachine.replica.consensus.fsm import Store

MAX_BYTES = 16 * 2**20
_OVERHEAD = 200
_PAGE_BYTES = 2**20
_MAX_TIMEOUT = 10.0


def _size(change: Change) -> int:
    return len(change.key) + len(change.value or b"") + _OVERHEAD


class KeyHistory:
    """The most recent changes to keys, up to `MAX_BYTES` of them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._changes: deque[Change] = deque()
        self._bytes = 0
        self._floor = 0
        """The revision after which every change is still in the history."""
        store.feed.subscribe(self._record, kv.entries)

    async def next_changes(self, request: NextChanges) -> Changes:
        """Return the next page of changes under a prefix. If there are none, wait up to the request's timeout."""
        page = self._page(request.prefix, request.after)

        def has_updates() -> bool:
            nonlocal page
            if page.through >= self._floor and not page.changes:
                page = self._page(request.prefix, page.through)
            return bool(page.changes) or page.through < self._floor

        await self._store.feed.applied.until(has_updates, min(request.timeout, _MAX_TIMEOUT))
        return page

    def _page(self, prefix: str, after: int) -> Changes:
        if after < self._floor:
            raise FellBehind(
                f"the watch is at revision {after}, and only changes after {self._floor} are kept.\n"
                "Start a new watch, which begins with what is there now."
            )
        newer = list(takewhile(lambda change: change.revision > after, reversed(self._changes)))
        found: list[Change] = []
        size = 0
        for change in reversed(newer):
            if change.key.startswith(prefix):
                if size >= _PAGE_BYTES:
                    return Changes(found, found[-1].revision, more=True)
                found.append(change)
                size += _size(change)
        return Changes(found, max(after, self._store.state.counter), more=False)

    def _record(self, write: transaction.TableChange | None) -> None:
        if write is None:
            self._changes.clear()
            self._bytes, self._floor = 0, self._store.state.counter
            return
        key, value = write.key, write.new.value if write.new else None
        self._changes.append(Change(key, value, write.revision))
        self._bytes += len(key) + len(value or b"") + _OVERHEAD  # This is `_size`, inlined for speed.
        while self._bytes > MAX_BYTES:
            oldest = self._changes.popleft()
            self._bytes, self._floor = self._bytes - _size(oldest), oldest.revision


class KeyScan:
    """A cursor over the keys under a prefix as they were when it was opened, read a page at a time."""

    def __init__(self, store: Store, request: Scan) -> None:
        self._view, self._revision = FrozenView(store.state), store.state.counter
        self._prefix = request.prefix
        self._start: str | None = request.start

    def close(self) -> None:
        self._view.close()

    def next_entries(self) -> Entries:
        entries: list[kv.Entry] = []
        if self._start is not None:
            entries, self._start = kv.page(self._view, self._prefix, self._start)
        return Entries(entries, self._revision, more=self._start is not None)

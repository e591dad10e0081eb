"""Serves watches and scans of the key-value store.

A client first scans the keys as they are at one revision, and then repeatedly asks for the changes after the last
revision that it has seen. The changes come from the journal, which all watchers share, so a slow watcher costs a
replica nothing. A watcher that asks for changes that have been dropped gets `FellBehind`, and never a gap.
"""

from collections.abc import Iterator

from statemachine.kernel import Steps, journal
from statemachine.kernel.views import FrozenView
from statemachine.model.kv import ranges, store as kv
from statemachine.protocol.requests.store import Changes, Entries, KeyValues, NextChanges, Scan, ScanRange
from statemachine.protocol.types import Change
from statemachine.replica.consensus.fsm import Store

_OVERHEAD = 200
_PAGE_BYTES = 2**20
_MAX_TIMEOUT = 10.0


class KeyHistory:
    """Reads the changes to keys from the journal."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def next_changes(self, request: NextChanges) -> Changes:
        """Return the next page of changes under a prefix. If there are none, wait up to the request's timeout."""
        page = self._page(request.prefix, request.after)

        def has_updates() -> bool:
            nonlocal page
            floor = self._store.state.journal.floor
            if page.through >= floor and not page.changes:
                page = self._page(request.prefix, page.through)
            return bool(page.changes) or page.through < floor

        await self._store.feed.applied.until(has_updates, min(request.timeout, _MAX_TIMEOUT))
        return page

    def _page(self, prefix: str, after: int) -> Changes:
        kept = self._store.state.journal
        found: list[Change] = []
        size = 0
        for change in kept.changes[kept.position_after(after) :]:
            if change.table is kv.entries and change.key.startswith(prefix):
                if size >= _PAGE_BYTES:
                    return Changes(found, found[-1].revision, more=True)
                found.append(Change(change.key, change.new and change.new.value, change.revision))
                size += len(change.key) + len(found[-1].value or b"") + _OVERHEAD
        return Changes(found, max(after, self._store.state.counter), more=False)


class RangeScan:
    """A cursor over a range of keys as it was when the cursor was opened, or at an earlier revision."""

    def __init__(self, store: Store, request: ScanRange) -> None:
        self._view, self._request, self._left = FrozenView(store.state), request, request.limit
        self._rows: Iterator[ranges.Row] = iter(())

    def prepare(self) -> Steps[None]:
        """Find the writes to undo. Call this at once, before the journal can drop any of them."""
        span = self._request.span
        past = yield from ranges.past_of(self._view, span, self._request.revision)
        self._rows = ranges.rows(self._view, span, past, reverse=self._request.reverse)

    def close(self) -> None:
        self._view.close()

    def next_page(self) -> KeyValues:
        page, may_go_on = ranges.next_page(self._rows, self._left, keys_only=self._request.keys_only)
        self._left = self._left and self._left - len(page)
        return KeyValues(page, journal.revision_of(self._view), more=may_go_on and self._left != 0)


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

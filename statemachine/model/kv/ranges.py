"""Reading ranges of keys, as they are now or as they were at an earlier revision.

A read of the past takes the present keys, and undoes the writes that the journal has kept since that revision. So it
costs one pass over those writes, and keeping the past costs a write no index.
"""

import heapq
from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain, takewhile
from operator import itemgetter
from typing import Any

import msgspec

from statemachine.kernel import App, Steps, Table, View, journal
from statemachine.kernel.views import items_before
from statemachine.model.kv import keys, leases, store as kv
from statemachine.model.kv.keys import Range
from statemachine.model.kv.store import Entry, StoredValue

app = App("raftctl.ranges")

_PAGE_ENTRIES, _PAGE_BYTES = 1000, 2**20
_ROWS_IN_A_STEP = 64

Row = tuple[bytes, StoredValue]
Past = dict[bytes, StoredValue | None]
"""The earlier value of each key that has been written since some revision. None means that it was absent then."""


class KeyValue(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A key and all that is known of it, as it is sent to clients."""

    key: bytes
    value: bytes
    revision: int
    create_revision: int
    version: int
    lease: int
    transaction: int
    """The first revision of the transaction that last set the key. etcd's API shows this as the key's revision."""
    create_transaction: int
    has_session: bool = False
    time_left: int = 0
    """The time until the key's lease expires, if it has one and the request asked for this."""

    def as_entry(self) -> Entry:
        return Entry(keys.as_text(self.key), self.value, self.revision, self.create_revision, self.version)


def describe(key: bytes, stored: StoredValue, *, with_value: bool = True) -> KeyValue:
    transactions = stored.transaction or stored.revision, stored.create_transaction
    lease = leases.id_of(stored.session)
    details = stored.revision, stored.create_revision, stored.version, lease, *transactions
    return KeyValue(key, stored.value if with_value else b"", *details, has_session=bool(stored.session and not lease))


def past_of(view: View, span: Range, revision: int | None) -> Steps[Past]:
    """Return what `rows` needs to show a range as it was at a revision. None means the present."""
    past: Past = {}
    for number, change in enumerate([] if revision is None else journal.undone_since(view, revision)):
        if (key := keys.as_bytes(change.key)) in span and key not in past:
            past[key] = change.old
        if number % _ROWS_IN_A_STEP == 0:
            yield
    return past


def rows(view: View, span: Range, past: Past | None = None, *, reverse: bool = False) -> Iterator[Row]:
    """Yield the keys in a range with their values, in order."""
    if span.end is None:
        stored = past[span.start] if past and span.start in past else kv.lookup(view, keys.as_stored(span.start))
        return iter([(span.start, stored)] if stored else [])
    sources = [_walk(view, table, span, reverse) for table in kv.TABLES]
    if past:
        sources = [(row for row in source if row[0] not in past) for source in sources]
        sources.append(
            iter(sorted(((key, old) for key, old in past.items() if old), key=itemgetter(0), reverse=reverse))
        )
    return heapq.merge(*sources, key=itemgetter(0), reverse=reverse)


def select(
    view: View, span: Range, revision: int | None, within: tuple[str, ...] | None, *, reverse: bool = False
) -> Steps[Iterator[Row]]:
    """Return the rows of a range as they were at a revision. With `within`, only those under these prefixes."""
    parts = keys.parts_under(span, within)
    past = yield from past_of(view, span, revision)
    pasts: list[Past] = [past]
    if within is not None:
        pasts, starts = [{} for _ in parts], [part.start for part in parts]
        for number, (key, old) in enumerate(past.items()):
            if (position := bisect_right(starts, key) - 1) >= 0 and key in parts[position]:
                pasts[position][key] = old
            if number % _ROWS_IN_A_STEP == 0:
                yield
    found = [rows(view, part, undone, reverse=reverse) for part, undone in zip(parts, pasts, strict=True)]
    return chain.from_iterable(found[::-1] if reverse else found)


def _walk(view: View, table: Table[Any, StoredValue], span: Range, reverse: bool) -> Iterator[Row]:
    bound = span.end if reverse else span.start
    first = (keys.first_text_from(bound) if table is kv.entries else bound) if bound else None
    if reverse:
        found = items_before(view, table, first)
    else:
        found = view.items(table, first) if first is not None or not bound else iter(())
    return takewhile(lambda row: row[0] in span, ((keys.as_bytes(key), stored) for key, stored in found))


def next_page(found: Iterator[Row], most: int | None, *, keys_only: bool) -> tuple[list[KeyValue], bool]:
    """Take a page of up to `most` rows, and return it with whether the rows may go on."""
    page, size = [], 0
    for key, stored in found:
        page.append(entry := describe(key, stored, with_value=not keys_only))
        size += len(key) + len(entry.value)
        if len(page) == min(most or _PAGE_ENTRIES, _PAGE_ENTRIES) or size >= _PAGE_BYTES:
            return page, True
    return page, False


def with_time_left(view: View, entry: KeyValue) -> KeyValue:
    lease = view.get(leases.leases, entry.lease)
    return msgspec.structs.replace(entry, time_left=max(0, lease.deadline - view.clock)) if lease else entry


@app.query(name="get", role="reader")
def get(view: View, key: bytes) -> KeyValue | None:
    stored = kv.lookup(view, keys.as_stored(key))
    return describe(key, stored) if stored else None


@app.long_query(name="get_past", role="reader")
def get_past(view: View, key: bytes, revision: int) -> Steps[KeyValue | None]:
    """Return a key as it was at a revision, or None if it was absent."""
    past = yield from past_of(view, Range(key), revision)
    return next((describe(*row) for row in rows(view, Range(key), past)), None)


@app.long_query(name="count", role="reader")
def count(view: View, span: Range, revision: int | None, within: tuple[str, ...] | None = None) -> Steps[int]:
    """Return the number of keys in a range, now or at a revision. With `within`, only those under these prefixes."""
    total = 0
    for _ in (yield from select(view, span, revision, within)):
        if (total := total + 1) % _ROWS_IN_A_STEP == 0:
            yield
    return total

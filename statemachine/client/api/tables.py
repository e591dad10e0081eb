"""Watches a table of the cluster's app, and carries on through lost connections without a gap or a repeat."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic

import msgspec

from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel.errors import Conflict, FellBehind, Invalid, OutcomeUnknown, Unavailable
from statemachine.kernel.public import public
from statemachine.kernel.tables import K, R, Table
from statemachine.kernel.versions import stored
from statemachine.protocol.requests.store import NextTableWrites, TableWrites, WatchTable
from statemachine.protocol.rpc import ask

_REOPEN_PAUSE = 0.05


@public
@dataclass(frozen=True)
class RowChange(Generic[K, R]):
    """One change to a table: the row at `key` was put or, if `record` is None, deleted."""

    key: K
    record: R | None
    revision: int | None = field(default=None, compare=False)
    """The `after_revision` that resumes a watch after this change. Of a watch's first rows, only the last has one."""


async def watch(caller: Caller, table: Table[K, R], after: int | None) -> AsyncGenerator[RowChange[K, R], None]:
    """Yield a table's rows unless `after` is given, and then its changes. See `AsyncCluster.watch`."""
    if not isinstance(table, Table):
        raise Invalid(f"{table!r} is not a table. To watch keys, use `kv.watch`.")
    if after is not None and (type(after) is not int or not 0 <= after < 2**63):
        raise Invalid("`after_revision` takes the revision of an earlier change")
    changes_in, has_opened, has_yielded = _decoder(table), False, False
    while True:
        open_cursor = partial(caller.cursor, WatchTable(table.name, stored.version_of(table), after))
        with await (retry(open_cursor) if has_opened else open_cursor()) as (channel, cursor):
            has_opened = True
            while True:
                try:
                    page = await ask(channel, NextTableWrites(cursor))
                except (Unavailable, OutcomeUnknown):
                    break
                after, has_yielded = page.through, has_yielded or bool(page.writes)
                for change in changes_in(page):
                    yield change
        if after is None and has_yielded:
            raise FellBehind(f"the watch of {table.name} was interrupted before it had a revision.\nStart a new watch.")
        await asyncio.sleep(_REOPEN_PAUSE)


def _decoder(table: Table[K, R]) -> Callable[[TableWrites], Iterator[RowChange[K, R]]]:
    row: Any = tuple
    decode = msgspec.msgpack.Decoder(row[table._key, table._record | None]).decode

    def changes_in(page: TableWrites) -> Iterator[RowChange[K, R]]:
        for write in page.writes:
            try:
                key, record = decode(write.row)
            except msgspec.ValidationError as error:
                raise Conflict(
                    f"a row of table {table.name} does not fit this program's record: {error}", code="schema_mismatch"
                ) from None
            yield RowChange(key, record, page.through if write is page.writes[-1] else write.revision or None)

    return changes_in

"""Writes and reads the state as a series of small pages, so that the event loop can do other work in between."""

from collections.abc import Iterator

import msgspec
from xxhash import xxh3_128_intdigest

from statemachine.kernel.app import CombinedApp
from statemachine.kernel.errors import Halted
from statemachine.kernel.records import encode
from statemachine.kernel.state import State
from statemachine.kernel.tables import decode_row
from statemachine.kernel.views import FrozenView

FORMAT = 1
_PAGE_ROWS = 128
_PAGE_BYTES = 256 * 2**10


class _AnyHeader(msgspec.Struct):
    """The part of a snapshot's header that every later format must keep."""

    format: int


class _Header(_AnyHeader):
    clock: int
    counter: int
    quota: int
    digest: str


class _Page(msgspec.Struct, array_like=True):
    table: str
    rows: list[msgspec.Raw]


class Dump:
    """An iterable of the pages of the state as it was when the dump was created. Close it when done."""

    def __init__(self, state: State) -> None:
        self._header = _Header(FORMAT, state.clock, state.counter, state.quota, state.digest)
        self._hash_sum = state.hash_sum
        self._tables = sorted(state.records, key=lambda table: table.name)
        self._view = FrozenView(state)

    def close(self) -> None:
        self._view.close()

    def __iter__(self) -> Iterator[bytes]:
        yield encode(self._header)
        hash_sum = 0
        for table in self._tables:
            page, size = _Page(table.name, []), 0
            for item in self._view.items(table):
                row = encode(item)
                hash_sum += xxh3_128_intdigest(row, table._seed)
                page.rows.append(msgspec.Raw(row))
                size += len(row)
                if size >= _PAGE_BYTES or len(page.rows) >= _PAGE_ROWS:
                    yield encode(page)
                    page, size = _Page(table.name, []), 0
            if page.rows:
                yield encode(page)
        if hash_sum != self._hash_sum:
            raise Halted(
                "the state in memory no longer matches its digest. Restart this node to reload it from disk.",
                code="digest_mismatch",
            )


class Loader:
    """Builds a state from a dump's pages. It raises `ValueError` for damage, and `Halted` if other code is needed."""

    def __init__(self, app: CombinedApp) -> None:
        self._app = app
        self._state = State(app.tables.values())
        self._header: _Header | None = None
        self._hash_sum = 0
        """The sum of the hashes of the rows as they were stored."""
        self._mismatched_table: str | None = None
        """The first table whose rows this node's code would encode differently."""

    def feed(self, data: bytes) -> None:
        try:
            if self._header is None:
                self._start(data)
            else:
                self._load(msgspec.msgpack.decode(data, type=_Page))
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"a page does not decode: {error}") from None

    def finish(self) -> State:
        """Return the loaded state, after checking it against the digest in the header."""
        self._state.hash_sum = self._hash_sum
        if self._header is None or self._state.digest != self._header.digest:
            raise ValueError("its rows do not match its digest")
        if self._mismatched_table:
            raise _schema_mismatch(self._mismatched_table, "a field's type or default has changed")
        return self._state

    def _start(self, data: bytes) -> None:
        if (found := msgspec.msgpack.decode(data, type=_AnyHeader).format) != FORMAT:
            raise Halted(
                f"the snapshot's state has format {found}; this release reads {FORMAT}. Upgrade it.",
                code="format_too_new",
            )
        self._header = header = msgspec.msgpack.decode(data, type=_Header)
        self._state.clock, self._state.counter, self._state.quota = header.clock, header.counter, header.quota

    def _load(self, page: _Page) -> None:
        table = self._app.tables.get(page.table)
        if table is None:
            raise Halted(
                f"the snapshot holds the table {page.table}, which this node lacks. Use code that has it.",
                code="unknown_table",
            )
        try:
            rows = [decode_row(table, row) for row in page.rows]
        except (msgspec.ValidationError, TypeError, ArithmeticError, LookupError, AttributeError) as error:
            raise _schema_mismatch(page.table, error) from None
        try:
            for key, record in rows:
                self._state.write(table, key, record)
        except Exception as error:  # An index's function may raise anything.
            raise _schema_mismatch(page.table, repr(error)) from None
        self._hash_sum += sum(xxh3_128_intdigest(row, table._seed) for row in page.rows)
        if self._hash_sum != self._state.hash_sum:
            self._mismatched_table = self._mismatched_table or page.table


def _schema_mismatch(table: str, cause: object) -> Halted:
    return Halted(f"the snapshot's {table} records do not fit this node's code: {cause}", code="schema_mismatch")

"""Reading the state: as it is, or as it was at one point in time."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from statemachine.kernel.errors import Invalid
from statemachine.kernel.public import public
from statemachine.kernel.tables import Index, K, R, Table, entry_in

if TYPE_CHECKING:
    from statemachine.kernel.state import Order, State, UndoLog

_FIRST_PAGE, _PAGE = 4, 64
"""Most walks end after a row or two."""


@public
class View:
    """Reads the state. Its iterators stay valid while the state is written."""

    def __init__(self, state: State) -> None:
        self._state = state

    @property
    def clock(self) -> int:
        """The cluster clock, in microseconds. It never runs ahead of real time, so deadlines use it."""
        return self._state.clock

    def get(self, table: Table[K, R], key: K) -> R | None:
        try:
            record: R | None = self._state.records[table].get(key)
        except TypeError:
            raise Invalid(f"that cannot be a key of {table!r}") from None
        return record

    def items(self, table: Table[K, R], start: K | None = None) -> Iterator[tuple[K, R]]:
        """The rows in key order, from `start` on."""
        for key in self._walk(table, start):
            if (record := self.get(table, key)) is not None:
                yield key, record

    def values(self, table: Table[K, R]) -> Iterator[R]:
        return (record for _, record in self.items(table))

    def find(self, index: Index[K, R], *prefix: object, start: tuple[object, ...] = ()) -> Iterator[tuple[K, R]]:
        """The rows whose index value begins with `prefix`, in index order, from where the rest reaches `start`."""
        for entry in self._walk(index, prefix + start):
            if entry[: len(prefix)] != prefix:
                return
            record = self.get(index.table, entry[-1])
            if record is not None and entry_in(index, entry[-1], record) == entry:
                yield entry[-1], record

    def _walk(self, order: Order, start: Any) -> Iterator[Any]:
        page = self._page(order, start, _FIRST_PAGE, inclusive=True)
        while page:
            yield from page
            page = self._page(order, page[-1], _PAGE, inclusive=False)

    def _page(self, order: Order, start: Any, size: int, *, inclusive: bool) -> list[Any]:
        try:
            return list(islice(self._state.orders[order].irange(start, inclusive=(inclusive, True)), size))
        except TypeError:
            raise Invalid(f"that has no place in the order of {order!r}") from None


def is_full(view: View) -> bool:
    """Whether the present state has reached its quota."""
    return view._state.size >= view._state.quota


def quota_of(view: View) -> int:
    return view._state.quota


def room_left(view: View) -> int:
    """The bytes by which the present state may still grow. It is negative past the quota."""
    return view._state.quota - view._state.size


def freeze(view: View) -> FrozenView:
    return FrozenView(view._state)


class FrozenView(View):
    """The state as it was when this was made. Until it is closed, it keeps each row that is overwritten."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._past: UndoLog = state.remember()
        self._clock = state.clock
        self._closed = False

    def close(self) -> None:
        self._state.undo_logs.remove(self._past)
        self._closed = True

    @property
    def clock(self) -> int:
        return self._clock

    def get(self, table: Table[K, R], key: K) -> R | None:
        if self._closed:
            raise Invalid("the view was used after its `with` block")
        # A write keeps the old record before it stores the new. So in this order, any thread may read.
        present = super().get(table, key)
        record: R | None = self._past.records.get((table, key), present)
        return record

    def _page(self, order: Order, start: Any, size: int, *, inclusive: bool) -> list[Any]:
        page = super()._page(order, start, size, inclusive=inclusive)
        if (removed := self._past.removed.get(order)) is None:
            return page
        # Of two equal keys, a set keeps the first, which must be the one that the row had then.
        return sorted({*islice(removed.irange(start, inclusive=(inclusive, True)), size), *page})[:size]

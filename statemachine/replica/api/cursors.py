"""The watches, scans and backups that one client has open. They are closed when its connection ends."""

import itertools
from collections.abc import Callable
from typing import Self, TypeVar

from statemachine.kernel.errors import TooLarge, Unavailable
from statemachine.replica.api.backup import BackupStream
from statemachine.replica.watch.keys import KeyScan, RangeScan
from statemachine.replica.watch.rows import RowWatch
from statemachine.replica.watch.streams import WatchStream
from statemachine.replica.watch.tables import TableWatch
from transports.link import Link

Cursor = RowWatch | TableWatch | WatchStream | KeyScan | RangeScan | BackupStream
C = TypeVar("C", RowWatch, TableWatch, WatchStream, KeyScan, RangeScan, BackupStream)

MAX_CURSORS = 1024


class Cursors:
    """The open cursors of one connection, by number. Leaving its `with` block closes them all."""

    def __init__(self, link: Link, check_peer: Callable[[], object]) -> None:
        self.link, self.check_peer = link, check_peer
        """`check_peer` raises if the connection's peer may no longer read."""
        self._numbers = itertools.count()
        self._open: dict[int, Cursor] = {}

    def add(self, cursor: Cursor) -> int:
        """Keep a cursor, and return the number by which the client refers to it."""
        if len(self._open) >= MAX_CURSORS:
            cursor.close()
            raise TooLarge(f"one client may have {MAX_CURSORS} watches open")
        number = next(self._numbers)
        self._open[number] = cursor
        return number

    def get(self, number: int, kind: type[C]) -> C:
        """Return an open cursor of this kind.

        Raises `Unavailable` if there is none, so that the client opens a new one.
        """
        cursor = self._open.get(number)
        if not isinstance(cursor, kind):
            raise Unavailable("the cursor is closed")
        return cursor

    def close(self, number: int) -> None:
        if cursor := self._open.pop(number, None):
            cursor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for number in list(self._open):
            self.close(number)

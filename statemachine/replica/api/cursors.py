"""The watches, scans and backups that one client has open. They end with its link."""

import itertools
from typing import Self, TypeVar

from statemachine.kernel.errors import TooLarge, Unavailable
from statemachine.replica.api.backup import BackupStream
from statemachine.replica.watch.keys import KeyScan
from statemachine.replica.watch.rows import RowWatch

Cursor = RowWatch | KeyScan | BackupStream
C = TypeVar("C", RowWatch, KeyScan, BackupStream)

MAX_CURSORS = 1024


class Cursors:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._open: dict[int, Cursor] = {}

    def add(self, cursor: Cursor) -> int:
        if len(self._open) >= MAX_CURSORS:
            cursor.close()
            raise TooLarge(f"one client may have {MAX_CURSORS} watches open")
        number = next(self._numbers)
        self._open[number] = cursor
        return number

    def get(self, number: int, kind: type[C]) -> C:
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

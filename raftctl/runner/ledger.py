"""The runner's local state: every task that it has been given, recorded before the task starts."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from statemachine.kernel.errors import StorageError
from statemachine.model.tasks import Report

FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE tasks (id TEXT PRIMARY KEY, ending BLOB, settled INTEGER NOT NULL DEFAULT 0) WITHOUT ROWID;
CREATE INDEX unsettled ON tasks (id) WHERE NOT settled;
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Ledger:
    """A task is settled once it has ended here, and the cluster no longer counts it as live."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._naming_the_file():
            self._db = sqlite3.connect(path)
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            (found,) = self._db.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise StorageError(f"{path} has format {found}, and this release reads {FORMAT}. Upgrade raftctl.")
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = FULL")
            if not found:
                self._db.executescript(_SCHEMA)

    def close(self) -> None:
        self._db.close()

    def unsettled(self) -> list[str]:
        with self._naming_the_file():
            return [task for (task,) in self._db.execute("SELECT id FROM tasks WHERE NOT settled")]

    def knows(self, task: str) -> bool:
        with self._naming_the_file():
            return self._db.execute("SELECT 1 FROM tasks WHERE id = ?", (task,)).fetchone() is not None

    def ending(self, task: str) -> Report | None:
        with self._naming_the_file():
            row = self._db.execute("SELECT ending FROM tasks WHERE id = ?", (task,)).fetchone()
            return msgspec.msgpack.decode(row[0], type=Report) if row and row[0] else None

    def update(self, *, given: Iterable[str] = (), ended: Iterable[Report] = (), settled: Iterable[str] = ()) -> None:
        """Record all of these in one transaction."""
        endings = [(msgspec.msgpack.encode(report), report.task) for report in ended]
        with self._naming_the_file(), self._db:
            self._db.executemany("INSERT OR IGNORE INTO tasks (id) VALUES (?)", zip(given))
            self._db.executemany("UPDATE tasks SET ending = ? WHERE id = ? AND ending IS NULL", endings)
            self._db.executemany("UPDATE tasks SET settled = 1 WHERE id = ?", zip(settled))

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise StorageError(
                f"cannot use {self._path}: {error}.\nMend that, then run `raftctl start`. If the file is damaged, "
                "delete it: no task is run again, but the output of earlier ones can no longer be fetched."
            ) from None

"""The runner's local state: every task that it has been given, from before it starts until the cluster forgets it.

Only `give` adds a row. So whatever else is under way when a task is collected, it is never written back.

The methods block, so the daemon calls them through `StateStore.run`. Space is reserved past the ends of both of
SQLite's files, so that endings can be recorded, and tasks collected, on a disk that is full.
"""

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from loguru import logger

from statemachine.kernel.errors import DiskFull, StorageError
from statemachine.model.jobs.tasks import Report
from statemachine.runtime.concurrency import off_loop
from statemachine.runtime.reserve import reserve

T = TypeVar("T")

FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE tasks (
    id TEXT PRIMARY KEY,
    created_at REAL NOT NULL,
    ending BLOB,
    settled_at REAL,
    unread_stdout INTEGER NOT NULL DEFAULT 0,
    unread_files INTEGER NOT NULL DEFAULT 0,
    collected TEXT
) WITHOUT ROWID;
CREATE INDEX unsettled ON tasks (id) WHERE settled_at IS NULL;
CREATE INDEX kept ON tasks (settled_at, id) WHERE settled_at IS NOT NULL AND collected IS NULL;
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_KEPT = "FROM tasks WHERE settled_at IS NOT NULL AND collected IS NULL"
_PAGE = 4096
_CHECKPOINT_PAGES = 32, 1000
"""The least and the most pages that the write-ahead log grows to. It takes a hundredth of a small file system."""
_FULL_PAUSE = 0.5


class TaskRow(NamedTuple):
    ending: Report | None
    collected: str | None
    """Why its directory was deleted, if it was."""


class RetainedTask(NamedTuple):
    """A settled task whose directory is still there."""

    settled_at: float
    id: str
    is_unread: bool


class StateStore:
    """A task is settled once it has ended here, and the cluster no longer counts it as live."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._read: dict[str, set[str]] = {"stdout": set(), "files": set()}
        self._turn = asyncio.Lock()
        with self._naming_the_file():
            self._db = sqlite3.connect(path, check_same_thread=False)
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            (found,) = self._db.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise StorageError(f"{path} has format {found}, and this release reads {FORMAT}. Upgrade raftctl.")
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = FULL")
            if not found:
                self._db.executescript(_SCHEMA)
            if (verdict := self._db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(" ".join(verdict.split()))
            counts = os.statvfs(path)
            pages = sorted((*_CHECKPOINT_PAGES, counts.f_blocks * counts.f_frsize // 100 // _PAGE))[1]
            self._db.execute(f"PRAGMA wal_autocheckpoint = {pages}")
        self._spare = pages * _PAGE
        self._files = [os.open(f"{path}{suffix}", os.O_WRONLY | os.O_CREAT, 0o600) for suffix in ("", "-wal")]
        self._reserve()

    def close(self) -> None:
        """Closing any descriptor of the database would release SQLite's lock, so they are closed last."""
        self._db.close()
        while self._files:
            os.close(self._files.pop())

    async def run(self, work: Callable[..., T], *args: object) -> T:
        """Do work that uses this ledger on a thread, one piece at a time. If the disk is too full, it is repeated."""
        has_warned = False
        while True:
            try:
                async with self._turn:
                    return await off_loop(work, *args)
            except DiskFull:
                if not has_warned:
                    logger.warning("waiting for disk space to record tasks", file=str(self._path))
                has_warned = True
                await asyncio.sleep(_FULL_PAUSE)

    async def look_up(self, task: str) -> TaskRow | None:
        """As `row`, for the event loop. One row is read in less time than it takes to wake a thread."""
        async with self._turn:
            return self.row(task)

    def row(self, task: str) -> TaskRow | None:
        with self._naming_the_file():
            for ending, collected in self._db.execute("SELECT ending, collected FROM tasks WHERE id = ?", (task,)):
                return TaskRow(msgspec.msgpack.decode(ending, type=Report) if ending else None, collected)
        return None

    def unsettled(self) -> list[str]:
        return [task for (task,) in self._select("id FROM tasks WHERE settled_at IS NULL")]

    def settled(self, after: str, limit: int) -> dict[str, float]:
        """By ID, with when the cluster made each."""
        query = "id, created_at FROM tasks WHERE settled_at IS NOT NULL AND id > ? ORDER BY id LIMIT ?"
        return dict(self._select(query, after, limit))

    def count_retained(self) -> int:
        return int(self._select(f"count(*) {_KEPT}")[0][0])

    def retained(self, after: RetainedTask | None, limit: int) -> list[RetainedTask]:
        """The oldest first."""
        query = f"settled_at, id, unread_stdout OR unread_files {_KEPT} AND (settled_at, id) > (?, ?)"
        rows = self._select(f"{query} ORDER BY settled_at, id LIMIT ?", *(after[:2] if after else (-1, "")), limit)
        return [RetainedTask(settled_at, task, bool(is_unread)) for settled_at, task, is_unread in rows]

    def add(self, tasks: dict[str, float]) -> None:
        self._change("INSERT OR IGNORE INTO tasks (id, created_at) VALUES (?, ?)", tasks.items())

    def end(self, ending: Report, *, has_stdout: bool, has_files: bool) -> None:
        statement = "UPDATE tasks SET ending = ?, unread_stdout = ?, unread_files = ? WHERE id = ? AND ending IS NULL"
        self._change(statement, [(msgspec.msgpack.encode(ending), has_stdout, has_files, ending.task)])

    def settle(self, tasks: Iterable[str], now: float) -> None:
        self._change("UPDATE tasks SET settled_at = ? WHERE id = ? AND settled_at IS NULL", ((now, t) for t in tasks))

    def note_read(self, task: str, what: str = "stdout") -> None:
        """It is stored by the next `flush`. If it is lost, the task is only kept for longer."""
        self._read[what].add(task)

    def flush(self) -> None:
        for what, tasks in self._read.items():
            if noted := tasks.copy():  # The event loop may add more meanwhile.
                self._change(f"UPDATE tasks SET unread_{what} = 0 WHERE id = ?", zip(noted))
                tasks -= noted

    def collect(self, tasks: Iterable[str], why: str) -> None:
        self._change("UPDATE tasks SET collected = ? WHERE id = ? AND collected IS NULL", ((why, t) for t in tasks))

    def forget(self, tasks: Iterable[str]) -> None:
        self._change("DELETE FROM tasks WHERE id = ?", zip(tasks))

    @contextlib.contextmanager
    def transaction(self, *, durably: bool = True) -> Iterator[None]:
        """Changes in the block share one transaction. Unless `durably`, it is synced only with the next that is."""
        with self._naming_the_file():
            if self._db.in_transaction:
                yield
                return
            self._db.execute(f"PRAGMA synchronous = {'FULL' if durably else 'NORMAL'}")
            with self._db:
                self._db.execute("BEGIN")
                yield
            self._reserve()

    def _reserve(self) -> None:
        """A checkpoint truncates the database, which gives its reserve back. So this is looked at after each commit."""
        for descriptor in self._files:
            found = os.fstat(descriptor)
            size = found.st_size + self._spare // 4 if descriptor == self._files[0] else self._spare * 3 // 2
            if found.st_blocks * 512 < size:
                reserve(descriptor, 0, size)

    def _select(self, query: str, *parameters: object) -> list[Any]:
        with self._naming_the_file():
            return self._db.execute(f"SELECT {query}", parameters).fetchall()

    def _change(self, statement: str, rows: Iterable[tuple[object, ...]]) -> None:
        with self.transaction():
            self._db.executemany(statement, rows)

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, msgspec.DecodeError, UnicodeDecodeError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise DiskFull(f"cannot write {self._path}: the disk is full") from None
            raise StorageError(
                f"cannot use {self._path}: {error}.\nMend that, then run `raftctl start`. If the file is damaged, "
                f"delete {self._path.name}*: it is made again from the tasks' directories, and no task is run again."
            ) from None

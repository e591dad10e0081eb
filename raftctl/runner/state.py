"""The runner's local database, with a row for each task from before it starts until the cluster forgets it.

Only `add` inserts a row. So a write that is under way when a task is deleted never brings the task back.

The methods block, so the daemon calls them through `StateStore.run`. Space is reserved past the ends of both of
SQLite's files, so that final reports can be recorded, and tasks collected, on a disk that is full.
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

from statemachine.kernel.errors import DiskFull, StorageError, require_format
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
_RETAINED = "FROM tasks WHERE settled_at IS NOT NULL AND collected IS NULL"
_MARK_READ = {
    "stdout": "unread_stdout = unread_stdout & ~1",
    "stderr": "unread_stdout = unread_stdout & ~2",
    "files": "unread_files = 0",
}
"""The change that marks each kind of result as read. The column `unread_stdout` has a bit for each of two streams."""
_PAGE = 4096
_CHECKPOINT_PAGES = 32, 1000
"""The bounds on the write-ahead log's size in pages. Within them, it takes a hundredth of the file system."""
_DISK_FULL_PAUSE = 0.5


class TaskRow(NamedTuple):
    """What the state store has recorded about one task."""

    final_report: Report | None
    collected: str | None
    """The reason why the task's directory was deleted, or None if it was not."""


class RetainedTask(NamedTuple):
    """A task that has ended, and is no longer live in the cluster, but whose directory has not been deleted yet."""

    settled_at: float
    id: str
    is_unread: bool


class SettledTask(NamedTuple):
    """When a task was created, and when it was found to be no longer live in the cluster."""

    created_at: float
    settled_at: float


class StateStore:
    """The SQLite database of this node's tasks.

    A task is *settled* once it has ended here and the cluster no longer counts it as live. It is *retained* from then
    until it is *collected*, which is when its directory is deleted.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._read: dict[str, set[str]] = {what: set() for what in _MARK_READ}
        self._lock = asyncio.Lock()
        with self._translating_errors():
            self._db = sqlite3.connect(path, check_same_thread=False)
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            (found,) = self._db.execute("PRAGMA user_version").fetchone()
            require_format(path, found, FORMAT)
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = FULL")
            if not found:
                self._db.executescript(_SCHEMA)
            if (result := self._db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(" ".join(result.split()))
            counts = os.statvfs(path)
            pages = sorted((*_CHECKPOINT_PAGES, counts.f_blocks * counts.f_frsize // 100 // _PAGE))[1]
            self._db.execute(f"PRAGMA wal_autocheckpoint = {pages}")
        self._spare = pages * _PAGE
        self._files = [os.open(f"{path}{suffix}", os.O_WRONLY | os.O_CREAT, 0o600) for suffix in ("", "-wal")]
        self._reserve()

    def close(self) -> None:
        """Close the database. The extra descriptors are closed last, as closing one would release SQLite's lock."""
        self._db.close()
        while self._files:
            os.close(self._files.pop())

    async def run(self, work: Callable[..., T], *args: object) -> T:
        """Call a function that uses this store on a thread, one call at a time. Retry it while the disk is full."""
        has_warned = False
        while True:
            try:
                async with self._lock:
                    return await off_loop(work, *args)
            except DiskFull:
                if not has_warned:
                    logger.warning("waiting for disk space to record tasks", file=str(self._path))
                has_warned = True
                await asyncio.sleep(_DISK_FULL_PAUSE)

    async def look_up(self, task: str) -> TaskRow | None:
        """Return a task's row, on the event loop. Reading one row takes less time than waking a thread."""
        async with self._lock:
            return self.row(task)

    def row(self, task: str) -> TaskRow | None:
        with self._translating_errors():
            for ending, collected in self._db.execute("SELECT ending, collected FROM tasks WHERE id = ?", (task,)):
                return TaskRow(msgspec.msgpack.decode(ending, type=Report) if ending else None, collected)
        return None

    def unsettled(self) -> list[str]:
        return [task for (task,) in self._select("id FROM tasks WHERE settled_at IS NULL")]

    def settled(self, after: str, limit: int) -> dict[str, SettledTask]:
        """Return a page of the ended tasks that are no longer live in the cluster, by ID."""
        query = "id, created_at, settled_at FROM tasks WHERE settled_at IS NOT NULL AND id > ? ORDER BY id LIMIT ?"
        return {task: SettledTask(*times) for task, *times in self._select(query, after, limit)}

    def count_retained(self) -> int:
        return int(self._select(f"count(*) {_RETAINED}")[0][0])

    def retained(self, after: RetainedTask | None, limit: int) -> list[RetainedTask]:
        """Return a page of the tasks that are no longer live but still have their directories, the oldest first."""
        query = f"settled_at, id, unread_stdout OR unread_files {_RETAINED} AND (settled_at, id) > (?, ?)"
        rows = self._select(f"{query} ORDER BY settled_at, id LIMIT ?", *(after[:2] if after else (-1, "")), limit)
        return [RetainedTask(settled_at, task, bool(is_unread)) for settled_at, task, is_unread in rows]

    def without_unread_output(self, tasks: Iterable[str]) -> list[str]:
        """Return those of these tasks that are settled, and whose output is empty, or has been read."""
        query = "1 FROM tasks WHERE id = ? AND settled_at IS NOT NULL AND NOT unread_stdout"
        return [task for task in tasks if self._select(query, task)]

    def add(self, tasks: dict[str, float]) -> None:
        """Add tasks, given as IDs with creation times. A task that has a row already is left as it is."""
        self._change("INSERT OR IGNORE INTO tasks (id, created_at) VALUES (?, ?)", tasks.items())

    def end(self, report: Report, *, has_stdout: bool, has_files: bool, has_stderr: bool = False) -> None:
        """Record a task's final report, and which results it has that are yet to be read. The first report is kept."""
        statement = "UPDATE tasks SET ending = ?, unread_stdout = ?, unread_files = ? WHERE id = ? AND ending IS NULL"
        self._change(
            statement, [(msgspec.msgpack.encode(report), has_stdout | has_stderr << 1, has_files, report.task)]
        )

    def settle(self, tasks: Iterable[str], now: float) -> None:
        """Record that the cluster no longer counts these ended tasks as live, which starts their retention period."""
        self._change("UPDATE tasks SET settled_at = ? WHERE id = ? AND settled_at IS NULL", ((now, t) for t in tasks))

    def note_read(self, task: str, what: str = "stdout") -> None:
        """Note that a client has read a task's "stdout", "stderr" or "files" to the end.

        The next `flush` stores the note. If a crash loses it, the task is only retained for longer.
        """
        self._read[what].add(task)

    def flush(self) -> None:
        """Write to the database which tasks' results clients have read since the last flush."""
        for what, tasks in self._read.items():
            if read := tasks.copy():  # The event loop may add more meanwhile.
                self._change(f"UPDATE tasks SET {_MARK_READ[what]} WHERE id = ?", zip(read))
                tasks -= read

    def collect(self, tasks: Iterable[str], why: str) -> None:
        """Record why the directories of these tasks are about to be deleted."""
        self._change("UPDATE tasks SET collected = ? WHERE id = ? AND collected IS NULL", ((why, t) for t in tasks))

    def forget(self, tasks: Iterable[str]) -> None:
        """Delete the rows of these tasks."""
        self._change("DELETE FROM tasks WHERE id = ?", zip(tasks))

    @contextlib.contextmanager
    def transaction(self, *, durably: bool = True) -> Iterator[None]:
        """Make the block's changes in one transaction. Without `durably`, only the next durable one syncs them."""
        with self._translating_errors():
            if self._db.in_transaction:
                yield
                return
            self._db.execute(f"PRAGMA synchronous = {'FULL' if durably else 'NORMAL'}")
            with self._db:
                self._db.execute("BEGIN")
                yield
            self._reserve()

    def _reserve(self) -> None:
        """Reserve disk space past the ends of the database and of its write-ahead log.

        This runs after each commit, because a checkpoint truncates the database and so frees its reserve.
        """
        for descriptor in self._files:
            found = os.fstat(descriptor)
            size = found.st_size + self._spare // 4 if descriptor == self._files[0] else self._spare * 3 // 2
            if found.st_blocks * 512 < size:
                reserve(descriptor, 0, size)

    def _select(self, query: str, *parameters: object) -> list[Any]:
        with self._translating_errors():
            return self._db.execute(f"SELECT {query}", parameters).fetchall()

    def _change(self, statement: str, rows: Iterable[tuple[object, ...]]) -> None:
        with self.transaction():
            self._db.executemany(statement, rows)

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, msgspec.DecodeError, UnicodeDecodeError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise DiskFull(f"cannot write {self._path}: the disk is full") from None
            raise StorageError(
                f"cannot use {self._path}: {error}.\nFix the cause, then run `raftctl start`. If the file is damaged, "
                f"delete {self._path.name}*: it is made again from the tasks' directories, and no task is run again."
            ) from None

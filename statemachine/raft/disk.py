"""The engine's storage in a directory: a checksummed log in SQLite, and snapshot files beside it."""

import contextlib
import os
import sqlite3
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from statemachine import files
from statemachine.kernel.errors import StorageError
from statemachine.raft.storage import Entry, Head

FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE head (id INTEGER PRIMARY KEY, saves INTEGER NOT NULL, body BLOB NOT NULL, checksum INTEGER NOT NULL);
CREATE TABLE entries (id INTEGER PRIMARY KEY, term INTEGER NOT NULL, body BLOB NOT NULL, checksum INTEGER NOT NULL);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_TRIM_BYTES, _ROW_BYTES = 8 * 2**10, 512
"""A save trims this much more than twice what it adds. Each row counts for this much more than its body."""
_FREED_AT_ONCE = 4 * 2**20
_ROW_KEY = struct.Struct(">qq")
_SEAL = struct.Struct(">qI")
_REJOIN = (
    "Nothing damaged was applied. To rejoin from the other managers, run `raftctl node rm` for this node on one of "
    "them, delete this data directory, and `raftctl join` again. With no other manager, restore a backup."
)

_FAILURES = OSError, sqlite3.Error, UnicodeDecodeError
# Failures of the disk or the host, which leave the data whole.
_ENVIRONMENT = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_BUSY", "SQLITE_PERM")

Row = tuple[int, int, bytes, int]


class DiskStorage:
    """The caller holds the directory's lock.

    SQLite takes a damaged frame in its write-ahead log for the end of that log, and silently drops every later
    transaction. So each save is followed by writing its number to a second file, the seal. That write is not synced:
    it may lag behind the database, but it never leads, unless the database has lost what it once had.
    """

    def __init__(self, directory: Path, *, create: bool = False) -> None:
        self._directory = directory
        self._path = directory / "log.db"
        self._draft = directory / "snapshot.new"
        self._saves = 0
        self._trimmed = 0
        self._overtrimmed = 0
        """An entry is deleted whole. The next saves trim this many bytes less, to make up for a large one."""
        self._last_index = 0
        if not create and not self._path.exists():
            raise self._damaged(self._path, "it is missing")
        with self._using(self._path), contextlib.ExitStack() as opened:
            if create:
                directory.mkdir(mode=0o700)
            self._db = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
            opened.callback(self._db.close)
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            if not create:
                self._check_format()
            self._seal = os.open(directory / "log.seal", os.O_RDWR | os.O_CREAT, 0o600)
            opened.callback(os.close, self._seal)
            for pragma in ("journal_mode = WAL", "synchronous = FULL", "fullfsync = ON", "secure_delete = OFF"):
                self._db.execute(f"PRAGMA {pragma}")
            self._db.execute(f"PRAGMA journal_size_limit = {16 * 2**20}")
            if create:
                self._db.executescript(_SCHEMA)
                self.save(Head(), [])
                os.fsync(self._seal)
                files.sync_directory(directory)
                files.sync_directory(directory.parent)
            self._opened = opened.pop_all()

    def close(self) -> None:
        self._opened.close()

    def load(self) -> tuple[Head, list[Entry]]:
        with self._using(self._path):
            rows = self._verified("SELECT * FROM head")
            if len(rows) != 1:
                raise self._damaged(self._path, "its term and vote are missing")
            _, self._saves, body, _ = rows[0]
            self._check_seal()
            head = msgspec.msgpack.decode(body, type=Head)
            rows = self._verified("SELECT * FROM entries WHERE id > ? ORDER BY id", head.snapshot.index)
            if [row[0] for row in rows] != list(range(head.snapshot.index + 1, head.last_index + 1)):
                raise self._damaged(self._path, f"entries are missing before index {head.last_index + 1}")
            # If a save was killed in its sync, or that failed, it loads from the page cache though it is on no disk.
            # Whatever is loaded may be acknowledged without another save, so it is written out and synced here.
            self._db.execute("PRAGMA wal_checkpoint")
        self._last_index = head.last_index
        return head, [(body, index, term) for index, term, body, _ in rows]

    def save(self, head: Head, entries: list[Entry]) -> None:
        self._saves += 1
        try:
            self._db.execute("BEGIN")
            self._db.execute(
                "REPLACE INTO head VALUES (?, ?, ?, ?)", _row(0, self._saves, msgspec.msgpack.encode(head))
            )
            if head.last_index < self._last_index:
                self._db.execute("DELETE FROM entries WHERE id > ?", (head.last_index,))
            rows = [_row(index, term, body) for body, index, term in entries]
            self._db.executemany("REPLACE INTO entries VALUES (?, ?, ?, ?)", rows)
            if self._trimmed < head.snapshot.index:
                self._trim(head.snapshot.index, 2 * sum(len(body) + _ROW_BYTES for body, _, _ in entries) + _TRIM_BYTES)
            self._db.execute("COMMIT")
            os.pwrite(self._seal, _SEAL.pack(self._saves, _checksum(0, self._saves, b"")), 0)
        except _FAILURES as error:
            raise self._explained(self._path, error) from None
        self._last_index = head.last_index

    def write_draft(self, offset: int, data: bytes) -> None:
        with self._using(self._draft), open(self._draft, "ab" if offset else "wb", opener=files.private) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # Piece by piece, or one large flush would hold up the log's.

    def publish_draft(self, index: int) -> None:
        with self._using(self._snapshot(index)):
            self._draft.replace(self._snapshot(index))
            files.sync_directory(self._directory)

    def read_snapshot(self, index: int, offset: int, size: int) -> bytes:
        with self._using(self._snapshot(index)), self._snapshot(index).open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def prune_snapshots(self, keep: int) -> None:
        with self._using(self._directory):
            for path in self._directory.glob("snapshot*"):
                if path != self._snapshot(keep):
                    _remove_gently(path)

    def damaged_snapshot(self, index: int, cause: str) -> Exception:
        return self._damaged(self._snapshot(index), cause)

    def _snapshot(self, index: int) -> Path:
        return self._directory / f"snapshot-{index}"

    def _trim(self, through: int, room: int) -> None:
        """Delete about `room` bytes of the entries that the snapshot covers. All at once would stall the loop."""
        room -= self._overtrimmed
        if room > 0:
            rows = self._db.execute("SELECT id, length(body) FROM entries WHERE id <= ? ORDER BY id", (through,))
            with contextlib.closing(rows):
                self._trimmed = next((index for index, size in rows if (room := room - size - _ROW_BYTES) < 0), through)
            self._db.execute("DELETE FROM entries WHERE id <= ?", (self._trimmed,))
        self._overtrimmed = max(0, -room)

    def _check_format(self) -> None:
        (found,) = self._db.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            raise StorageError(f"{self._path} has format {found}, and this release reads {FORMAT}. Upgrade raftctl.")
        if found != FORMAT:
            raise self._damaged(self._path, "it is not a log")

    def _check_seal(self) -> None:
        seal = os.pread(self._seal, _SEAL.size, 0)
        saves, checksum = _SEAL.unpack(seal.ljust(_SEAL.size, b"\0"))
        if checksum == _checksum(0, saves, b"") and saves > self._saves:
            raise self._damaged(self._path, f"its last {saves - self._saves} transactions are gone")

    def _verified(self, query: str, *parameters: int) -> list[Row]:
        rows: list[Row] = self._db.execute(query, parameters).fetchall()
        for row in rows:
            if tuple(map(type, row)) != (int, int, bytes, int) or row != _row(*row[:3]):
                raise self._damaged(self._path, "a row fails its checksum")
        return rows

    @contextlib.contextmanager
    def _using(self, path: Path) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise self._explained(path, error) from None

    def _explained(self, path: Path, error: Exception) -> StorageError:
        if isinstance(error, FileNotFoundError):
            return self._damaged(path, "it is missing")
        if isinstance(error, OSError) or getattr(error, "sqlite_errorname", "").startswith(_ENVIRONMENT):
            return StorageError(f"cannot use {path}: {error}. Mend that, then run `raftctl start`.")
        return self._damaged(path, str(error))

    @staticmethod
    def _damaged(path: Path, cause: str) -> StorageError:
        return StorageError(f"{path} is damaged: {cause}.\n{_REJOIN}")


def _remove_gently(path: Path) -> None:
    """Freeing a large file at once holds up the file system's journal, and with it the log's syncs."""
    with path.open("r+b") as file:
        path.unlink()
        status = os.fstat(file.fileno())
        if not status.st_nlink:  # Otherwise it is someone's backup.
            for size in reversed(range(_FREED_AT_ONCE, status.st_size, _FREED_AT_ONCE)):
                file.truncate(size)
                os.fsync(file.fileno())


def _checksum(key: int, number: int, body: bytes) -> int:
    return zlib.crc32(body, zlib.crc32(_ROW_KEY.pack(key, number)))


def _row(key: int, number: int, body: bytes) -> Row:
    return key, number, body, _checksum(key, number, body)

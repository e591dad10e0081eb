"""The engine's storage in a directory: a checksummed log in SQLite, and snapshot files beside it."""

import asyncio
import contextlib
import os
import shutil
import sqlite3
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import msgspec

from statemachine.kernel.errors import DiskFull, StorageError, require_format
from statemachine.protocol import encryption
from statemachine.protocol.encryption import Cipher, FileEncryptor, Key
from statemachine.raft.storage.interface import Digest, Entry, HardState
from statemachine.runtime import files
from statemachine.runtime.reserve import reserve
from statemachine.runtime.threads import Worker

FORMAT, ENCRYPTED_FORMAT = 1, 2
_KEY_CHECK = "log.salt"
"""The name of the file that holds an encrypted log's header: its salt, and the value against which a key is checked."""
_SCHEMA = """
BEGIN;
CREATE TABLE head (id INTEGER PRIMARY KEY, saves INTEGER NOT NULL, body BLOB NOT NULL, checksum INTEGER NOT NULL);
CREATE TABLE entries (id INTEGER PRIMARY KEY, term INTEGER NOT NULL, body BLOB NOT NULL, checksum INTEGER NOT NULL);
PRAGMA user_version = {format};
COMMIT;
"""
_DIGESTS = "CREATE TABLE IF NOT EXISTS digests (id INTEGER PRIMARY KEY, zero INTEGER, body BLOB, checksum INTEGER)"
"""The SQL that creates the table of state digests, which runs in the first save.

A log without that table is valid, and has no recorded digests.
"""
_SAVE_WAIT = 0.003
"""The seconds for which the event loop blocks on a save, before it lets the save finish in the background.

Blocking is faster than being called back, and most disks need no longer.
"""
_RESERVE_BYTES, _RESERVE_SHARE = 64 * 2**20, 8
"""The two limits on the disk space that is reserved for the log.

The reserve is `_RESERVE_BYTES`, or the file system's size divided by `_RESERVE_SHARE` if that is less.
"""
_WAL_BYTES, _PAGE_BYTES = 16 * 2**20, 4096
_TRIM_BYTES, _ROW_BYTES = 8 * 2**10, 512
"""The sizes that decide how many old entries, which a snapshot covers, each save deletes.

A save deletes twice the bytes that it adds, plus `_TRIM_BYTES`. An entry counts as its body plus `_ROW_BYTES`.
"""
_FREED_AT_ONCE = 4 * 2**20
_ROW_KEY = struct.Struct(">qq")
_SEAL = struct.Struct(">qI")
_REJOIN = (
    "Nothing damaged was applied. To rejoin from the other managers, run `raftctl node rm` for this node on one of "
    "them, delete this data directory, and `raftctl join` again. With no other manager, restore a backup."
)

_FAILURES = OSError, sqlite3.Error, UnicodeDecodeError
# Failures of the disk or the host, which leave the data whole.
_ENVIRONMENT = ("SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_BUSY", "SQLITE_PERM")

Row = tuple[int, int, bytes, int]


class DiskStorage:
    """The Raft log and snapshots in one directory. The caller must hold the data directory's lock.

    SQLite treats a damaged frame in its write-ahead log as the end of that log, and silently drops every later
    transaction. To detect this, each save's number is also written to a second file, `log.seal`. That write is not
    synced, so the number may lag behind the database. It can be ahead only if the database has lost a transaction.

    Space is allocated ahead for the database and its write-ahead log, so that both can grow on a disk that others fill.

    A deleted entry stays in the database's free pages and in the write-ahead log until `erase` rewrites both. The empty
    file `log.erased` says that no erasure is due, so a log of release 0.1, which lacks that file, is erased once.

    With a key, the body of each row is encrypted for its table, its index and its term, and so are the snapshots. The
    head row gives the range of entries that must be present, so a log that lacks some is refused.
    """

    def __init__(self, directory: Path, key: Key | None = None, *, create: bool = False) -> None:
        self._directory, self.location = directory, str(directory)
        self._path = directory / "log.db"
        self._draft = directory / "snapshot.new"
        self._erased = directory / "log.erased"
        self._saves = 0
        self._trimmed = 0
        self._overtrimmed = 0
        """The bytes that were deleted beyond the last budget, because entries are deleted whole. Later saves delete
        less.
        """
        self._last_index = 0
        self._grown = 0
        """About how many bytes have been saved since disk space was last reserved for the log."""
        if not create and not self._path.exists():
            raise _damaged(self._path, "it is missing")
        self._cipher = (Cipher.create(key) if key else None) if create else unlock(directory, filter(None, [key]))
        self._format = ENCRYPTED_FORMAT if self._cipher else FORMAT
        self._draft_encryptor: FileEncryptor | None = None
        with self._using(self._path), contextlib.ExitStack() as opened:
            if create:
                directory.mkdir(mode=0o700)
                if self._cipher:
                    files.replace(directory / _KEY_CHECK, self._cipher.header)
            # Closing any descriptor of a file drops SQLite's locks on it, so these stay open for as long as it does.
            self._files = opened.enter_context(contextlib.ExitStack())
            self._db = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
            opened.callback(self._db.close)
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            if not create:
                self._check_format()
            self._seal = os.open(directory / "log.seal", os.O_RDWR | os.O_CREAT, 0o600)
            opened.callback(os.close, self._seal)
            for pragma in ("journal_mode = WAL", "synchronous = FULL", "fullfsync = ON", "secure_delete = OFF"):
                self._db.execute(f"PRAGMA {pragma}")
            self._db.execute("PRAGMA temp_store = MEMORY")  # Otherwise `erase` would copy the log to /var/tmp.
            if create:
                self._db.executescript(_SCHEMA.format(format=self._format))
                self._erased.touch(0o600)
            self.is_erasure_scheduled = not self._erased.exists()
            self._has_digests = bool(self._db.execute("SELECT 1 FROM sqlite_master WHERE name = 'digests'").fetchall())
            self._set_up_reserve()
            # If a save was killed in its sync, or that failed, it loads from the page cache though it is on no disk.
            # Whatever is loaded may be acknowledged without another save, so it is written out and synced here.
            self._db.execute("PRAGMA wal_checkpoint")
            if create:
                self.save(HardState(), [])
                os.fsync(self._seal)
                files.sync_directory(directory)
                files.sync_directory(directory.parent)
            self._worker = opened.enter_context(contextlib.closing(Worker("raftctl log")))
            self._opened = opened.pop_all()

    def close(self) -> None:
        self._opened.close()

    def load(self) -> tuple[HardState, list[Entry]]:
        with self._using(self._path):
            rows = self._verified("head")
            if len(rows) != 1:
                raise _damaged(self._path, "its term and vote are missing")
            _, self._saves, body, _ = rows[0]
            self._check_seal()
            head = msgspec.msgpack.decode(body, type=HardState)
            rows = self._verified("entries", "WHERE id > ? ORDER BY id", head.snapshot.index)
            if [row[0] for row in rows] != list(range(head.snapshot.index + 1, head.last_index + 1)):
                raise _damaged(self._path, f"entries are missing before index {head.last_index + 1}")
        self._last_index = head.last_index
        return head, [(body, index, term) for index, term, body, _ in rows]

    def load_digests(self) -> dict[int, str]:
        with self._using(self._path):
            rows = self._verified("digests") if self._has_digests else []
        return {index: body.decode() for index, _, body, _ in rows}

    def begin_save(
        self, head: HardState, entries: list[Entry], digests: Sequence[Digest]
    ) -> asyncio.Future[None] | None:
        saving = self._worker.run_within(_SAVE_WAIT, partial(self.save, head, entries, digests))
        return None if saving is None else asyncio.wrap_future(saving)

    def save(self, head: HardState, entries: list[Entry], digests: Sequence[Digest] = ()) -> None:
        self._saves += 1
        size, trimmed = sum(len(body) + _ROW_BYTES for body, _, _ in entries), self._trimmed
        if (grown := self._grown + size) > self._database_reserve // 16:
            grown = 0
            self._top_up_reserve()
        self._grown = grown
        try:
            self._db.execute("BEGIN")
            self._db.execute(
                "REPLACE INTO head VALUES (?, ?, ?, ?)",
                self._encode("head", 0, self._saves, msgspec.msgpack.encode(head)),
            )
            if head.last_index < self._last_index:
                self._db.execute("DELETE FROM entries WHERE id > ?", (head.last_index,))
            rows = [self._encode("entries", index, term, body) for body, index, term in entries]
            self._db.executemany("REPLACE INTO entries VALUES (?, ?, ?, ?)", rows)
            if not self._has_digests:
                self._db.execute(_DIGESTS)
            if rows := [self._encode("digests", index, 0, digest.encode()) for index, digest in digests]:
                self._db.executemany("REPLACE INTO digests VALUES (?, ?, ?, ?)", rows)
            if self._trimmed < head.snapshot.index:
                self._trim(head.snapshot.index, 2 * size + _TRIM_BYTES)
            self._db.execute("COMMIT")
            os.pwrite(self._seal, _SEAL.pack(self._saves, _checksum(0, self._saves, b"")), 0)
        except _FAILURES as error:
            self._trimmed = trimmed
            with contextlib.suppress(sqlite3.Error):
                self._db.rollback()
            raise self._explained(self._path, error) from None
        self._last_index, self._has_digests = head.last_index, True

    def write_draft(self, offset: int, data: bytes) -> None:
        if self._cipher and not offset:
            self._draft_encryptor = FileEncryptor(self._cipher)
        self._write_draft(
            "ab" if offset else "wb", self._draft_encryptor.update(data) if self._draft_encryptor else data
        )

    def publish_draft(self, index: int) -> None:
        if self._draft_encryptor:
            self._write_draft("ab", self._draft_encryptor.finish())
        with self._using(self._snapshot(index)):
            self._draft.replace(self._snapshot(index))
            files.sync_directory(self._directory)

    def read_snapshot(self, index: int, offset: int, size: int) -> bytes:
        with self._using(self._snapshot(index)), self._snapshot(index).open("rb") as file:
            read = partial(files.read_at, file)
            return encryption.read_decrypted(self._cipher, read, offset, size) if self._cipher else read(offset, size)

    def prune_snapshots(self, keep: int) -> None:
        with self._using(self._directory):
            for path in self._directory.glob("snapshot*"):
                if path != self._snapshot(keep):
                    _remove_in_steps(path)

    def schedule_erasure(self) -> None:
        with self._using(self._erased):
            self._erased.unlink(missing_ok=True)
            files.sync_directory(self._directory)
        self.is_erasure_scheduled = True

    def erase(self, through: int) -> None:
        with self._using(self._path):
            while self._trimmed < through:  # Saves take their turns between these steps.
                self._worker.submit(self._trim_alone, through).result()
            self._worker.submit(self._rewrite).result()
            files.sync_directory(self._directory)  # A snapshot that was pruned must not return after a power loss.
            self._erased.touch(0o600)
        self.is_erasure_scheduled = False

    def damaged_snapshot(self, index: int, cause: str) -> Exception:
        return _damaged(self._snapshot(index), cause)

    def _snapshot(self, index: int) -> Path:
        return self._directory / f"snapshot-{index}"

    def _write_draft(self, mode: str, data: bytes) -> None:
        with self._using(self._draft), open(self._draft, mode, opener=files.private) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # One large sync at the end would hold up the log's syncs.

    def _trim(self, through: int, room: int) -> None:
        """Delete about `room` bytes of the entries that the snapshot covers. All at once would stall a save."""
        room -= self._overtrimmed
        if room > 0:
            rows = self._db.execute("SELECT id, length(body) FROM entries WHERE id <= ? ORDER BY id", (through,))
            with contextlib.closing(rows):
                self._trimmed = next((index for index, size in rows if (room := room - size - _ROW_BYTES) < 0), through)
            self._db.execute("DELETE FROM entries WHERE id <= ?", (self._trimmed,))
            self._db.execute("DELETE FROM digests WHERE id < ?", (self._trimmed,))
        self._overtrimmed = max(0, -room)

    def _trim_alone(self, through: int) -> None:
        """Delete some of the entries that the snapshot covers, in a transaction of their own."""
        trimmed = self._trimmed
        try:
            with self._db:
                self._db.execute("BEGIN")
                self._db.execute(_DIGESTS)
                self._trim(through, _FREED_AT_ONCE)
        except _FAILURES:
            self._trimmed = trimmed
            raise

    def _rewrite(self) -> None:
        """Rebuild the database from its rows, which leaves no free page, and empty the write-ahead log."""
        try:
            self._db.execute("VACUUM")
            self._db.execute("PRAGMA main.wal_checkpoint(TRUNCATE)")
        finally:
            self._top_up_reserve()  # Truncating a file gives its reserve back.
        os.fsync(self._wal_file)

    def _set_up_reserve(self) -> None:
        """Reserve space for both files, and make checkpoints frequent enough for the write-ahead log to fit in its
        share.
        """
        total = min(_RESERVE_BYTES, shutil.disk_usage(self._directory).total // _RESERVE_SHARE or _RESERVE_BYTES)
        self._wal_reserve = min(_WAL_BYTES, total // 2)
        self._database_reserve = total - self._wal_reserve
        self._db.execute(f"PRAGMA journal_size_limit = {self._wal_reserve}")
        self._db.execute(f"PRAGMA wal_autocheckpoint = {max(1, min(1000, self._wal_reserve // 2 // _PAGE_BYTES))}")
        self._database_file, self._wal_file = (
            self._files.enter_context(open(path, "r+b", buffering=0)).fileno()  # noqa: SIM115
            for path in (self._path, f"{self._path}-wal")
        )
        self._top_up_reserve()

    def _top_up_reserve(self) -> None:
        reserve(self._wal_file, 0, self._wal_reserve)
        reserve(self._database_file, os.fstat(self._database_file).st_size, self._database_reserve)

    def _check_format(self) -> None:
        (found,) = self._db.execute("PRAGMA user_version").fetchone()
        require_format(self._path, found, ENCRYPTED_FORMAT)
        if found == ENCRYPTED_FORMAT and not self._cipher:
            raise _damaged(self._directory / _KEY_CHECK, "it is missing")
        if found != self._format:
            raise _damaged(self._path, "it is not a log")

    def _check_seal(self) -> None:
        seal = os.pread(self._seal, _SEAL.size, 0)
        saves, checksum = _SEAL.unpack(seal.ljust(_SEAL.size, b"\0"))
        if checksum == _checksum(0, saves, b"") and saves > self._saves:
            raise _damaged(self._path, f"its last {saves - self._saves} transactions are gone")

    def _encode(self, table: str, key: int, number: int, body: bytes) -> Row:
        return _row(key, number, self._cipher.encrypt(_place(table, key, number), body) if self._cipher else body)

    def _verified(self, table: str, clauses: str = "", *parameters: int) -> list[Row]:
        """Select rows of a table, check them, and return them with their bodies decrypted."""
        rows: list[Row] = self._db.execute(f"SELECT * FROM {table} {clauses}", parameters).fetchall()
        for row in rows:
            if tuple(map(type, row)) != (int, int, bytes, int) or row != _row(*row[:3]):
                raise _damaged(self._path, "a row fails its checksum")
        if self._cipher:
            try:
                for at, (key, number, body, checksum) in enumerate(rows):
                    rows[at] = key, number, self._cipher.decrypt(_place(table, key, number), body), checksum
            except ValueError:
                raise _damaged(self._path, "a row fails authentication") from None
        return rows

    @contextlib.contextmanager
    def _using(self, path: Path) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise self._explained(path, error) from None

    def _explained(self, path: Path, error: Exception) -> StorageError:
        if isinstance(error, FileNotFoundError):
            return _damaged(path, "it is missing")
        name = getattr(error, "sqlite_errorname", "")
        if name == "SQLITE_FULL" or (isinstance(error, OSError) and files.is_disk_full(error)):
            return DiskFull(f"cannot write to {self._directory}: the disk is full")
        if isinstance(error, OSError) or name.startswith(_ENVIRONMENT):
            return StorageError(f"cannot use {path}: {error}. Fix that, then run `raftctl start`.")
        return _damaged(path, str(error))


def unlock(directory: Path, keys: Iterable[Key]) -> Cipher | None:
    """Return the cipher of the log in `directory`, or None if the log is not encrypted. This changes no file.

    Raises `Invalid` if the log is encrypted, and not with one of `keys`.
    """
    path = directory / _KEY_CHECK
    try:
        return Cipher.unlock(path.read_bytes(), keys, f"the log in {directory}")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise _damaged(path, str(error)) from None


def _damaged(path: Path, cause: str) -> StorageError:
    return StorageError(f"{path} is damaged: {cause}.\n{_REJOIN}", code="storage_damaged")


def _remove_in_steps(path: Path) -> None:
    """Delete a large file in steps. Freeing it at once would stall the file system, and so the log's syncs."""
    with path.open("r+b") as file:
        path.unlink()
        status = os.fstat(file.fileno())
        if not status.st_nlink:  # A file with another hard link is someone's backup, and must stay whole.
            for size in reversed(range(_FREED_AT_ONCE, status.st_size, _FREED_AT_ONCE)):
                file.truncate(size)
                os.fsync(file.fileno())


def _place(table: str, key: int, number: int) -> bytes:
    return table.encode() + _ROW_KEY.pack(key, number)


def _checksum(key: int, number: int, body: bytes) -> int:
    return zlib.crc32(body, zlib.crc32(_ROW_KEY.pack(key, number)))


def _row(key: int, number: int, body: bytes) -> Row:
    return key, number, body, _checksum(key, number, body)

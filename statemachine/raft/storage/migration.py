"""Reads format 1 of the log, the SQLite database `log.db` of release 0.1, so that it can be copied to a log file.

Every later log keeps an empty database under that name, which has the later format's number. Release 0.1 then refuses
the directory with advice to upgrade, and does not call it damaged.
"""

import contextlib
import sqlite3
import struct
import zlib
from pathlib import Path

import msgspec

from statemachine.kernel.errors import require_format
from statemachine.raft.storage.errors import damaged, using
from statemachine.raft.storage.interface import HardState
from statemachine.raft.storage.log_file import FORMAT, Save
from statemachine.runtime import files

_NAME = "log.db"
_USER_VERSION = slice(60, 64)
"""Where a SQLite file's header has the format's number."""
_EMPTY_DATABASE = struct.pack(">16sH6B76xB4xH405x", b"SQLite format 3", 512, 1, 1, 0, 64, 32, 32, 13, 512)
"""A database of one 512-byte page: SQLite's file header, and a leaf with no rows, which is the list of tables.

It is spelt out because Python has `Connection.serialize` only with SQLite 3.36 or later, or with a build option.
"""
_DISK_FAILURES = "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_BUSY", "SQLITE_PERM", "SQLITE_FULL"
"""The errors that leave the data whole."""
_ROW_KEY = struct.Struct(">qq")


def is_due(directory: Path) -> bool:
    """Return whether the directory's log is still the database."""
    path = directory / _NAME
    with using(path), contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(_USER_VERSION.stop)[_USER_VERSION] != FORMAT.to_bytes(4)
    return False


def read(directory: Path, least_saves: int) -> Save:
    """Verify the database, and return all that it holds. It is damaged if it has had fewer than `least_saves` saves.

    SQLite treats a damaged frame in its write-ahead log as the end of that log, so only that number shows the loss.
    """
    path = directory / _NAME
    try:
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            (found,) = database.execute("PRAGMA user_version").fetchone()
            require_format(path, found, FORMAT)
            if found != 1:
                raise ValueError("it is not a log")
            contents = _read_tables(database, least_saves)
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # Otherwise that file could outlast the database.
            return contents
    except (sqlite3.Error, ValueError, msgspec.DecodeError) as error:
        if getattr(error, "sqlite_errorname", "").startswith(_DISK_FAILURES):
            with using(path):
                raise OSError(error) from None
        raise damaged(path, str(error)) from None


def finish(directory: Path) -> None:
    """Durably replace the database, if there is one, with the empty one. From then on, the log file is the log."""
    page = bytearray(_EMPTY_DATABASE)
    page[_USER_VERSION] = FORMAT.to_bytes(4)
    files.replace(directory / _NAME, bytes(page))


def _read_tables(database: sqlite3.Connection, least_saves: int) -> Save:
    heads = _verified(database, "SELECT * FROM head")
    if len(heads) != 1:
        raise ValueError("its term and vote are missing")
    _, saves, body = heads[0]
    if saves < least_saves:
        raise ValueError(f"its last {least_saves - saves} transactions are gone")
    head = msgspec.msgpack.decode(body, type=HardState)
    rows = _verified(database, "SELECT * FROM entries WHERE id > ? ORDER BY id", head.snapshot.index)
    if [row[0] for row in rows] != list(range(head.snapshot.index + 1, head.last_index + 1)):
        raise ValueError(f"entries are missing before index {head.last_index + 1}")
    return Save(saves, head, [(body, index, term) for index, term, body in rows], ())


def _verified(database: sqlite3.Connection, query: str, *parameters: int) -> list[tuple[int, int, bytes]]:
    rows = database.execute(query, parameters).fetchall()
    for row in rows:
        is_typed = tuple(map(type, row)) == (int, int, bytes, int)
        if not is_typed or row[3] != zlib.crc32(row[2], zlib.crc32(_ROW_KEY.pack(*row[:2]))):
            raise ValueError("a row fails its checksum")
    return [row[:3] for row in rows]

"""The log of release 0.1.0, a SQLite database that a killed manager left with its write-ahead log."""

import contextlib
import errno
import os
import sqlite3
from functools import partial
from unittest import mock

import pytest

from statemachine.kernel.errors import DiskFull
from statemachine.raft.storage.disk import DiskStorage
from statemachine.raft.storage.interface import HardState
from tests.errors import raises_code
from tests.formats.releases import released_log
from tests.fuzzing import flipped
from tests.statemachine.raft.storage.test_disk import contents, load


@pytest.fixture
def directory(tmp_path):
    return released_log(tmp_path)


def query(directory, statement):
    with contextlib.closing(sqlite3.connect(directory / "log.db", isolation_level=None)) as database:
        return database.execute(statement).fetchall()


def test_every_entry_is_copied_and_the_database_then_has_only_the_new_formats_number(directory):
    rows = query(directory, "SELECT body, id, term FROM entries ORDER BY id")

    head, entries = load(directory)

    assert entries == [row for row in rows if row[1] > head.snapshot.index] != []
    assert [name for name, data in contents(directory).items() if entries[-1][0] in data] == ["log"]
    assert query(directory, "PRAGMA user_version") == [(2,)]


def test_it_is_migrated_only_once(directory):
    with contextlib.closing(DiskStorage(directory)) as storage:
        head, _ = storage.load()
        storage.save(later := HardState(head.term + 1, None, 0, head.snapshot.index, head.snapshot), [])

    assert load(directory) == (later, [])


def test_a_migration_that_fills_the_disk_gives_the_space_back(directory):
    with mock.patch.object(os, "fdatasync", side_effect=OSError(errno.ENOSPC, "full")), pytest.raises(DiskFull):
        DiskStorage(directory)

    assert not (directory / "log").exists()
    assert load(directory)[1]


def test_it_needs_no_sqlite_that_can_serialize_a_database(directory):
    class Before336(sqlite3.Connection):
        serialize = None

    with mock.patch.object(sqlite3, "connect", partial(sqlite3.connect, factory=Before336)):
        assert load(directory)[1]

    assert query(directory, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize(
    "statement",
    [
        None,
        "DELETE FROM head",
        "DELETE FROM entries WHERE id = (SELECT max(id) FROM entries)",
        "UPDATE entries SET term = term + 1",
        "UPDATE entries SET body = 'text'",
        "DROP TABLE entries",
    ],
)
def test_a_damaged_database_is_refused_and_not_migrated(directory, statement):
    if statement:
        query(directory, statement)
    else:  # SQLite takes a damaged frame for the end of its write-ahead log.
        wal = (directory / "log.db-wal").read_bytes()
        (directory / "log.db-wal").write_bytes(flipped(wal, len(wal) - 100))

    for _ in range(2):
        with raises_code("storage_damaged", "log.db"):
            DiskStorage(directory)
    assert not (directory / "log").exists()

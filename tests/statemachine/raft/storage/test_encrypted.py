"""What a log's files give away: with a key, and after an erasure."""

import contextlib
import os
import shutil
import sqlite3

import pytest

from statemachine.protocol.encryption import Key
from statemachine.raft.storage import conversion, sqlite
from statemachine.raft.storage.interface import HardState, Snapshot
from statemachine.raft.storage.sqlite import DiskStorage
from tests.errors import raises_code
from tests.fuzzing import flipped

KEY, OTHER = Key(os.urandom(32), "the.key"), Key(os.urandom(32), "other.key")
HEAD = HardState(2, "a vote", 5, 5, Snapshot(2, 1, ("a voter",)))
ENTRIES = [(b"entry number %d" % index, index, 2) for index in (3, 4, 5)]
SNAPSHOT = b"the snapshot's content" * 2000
SAVED = (HEAD, ENTRIES), {4: "a digest"}, SNAPSHOT


def write(directory, key):
    with contextlib.closing(DiskStorage(directory, key, create=True)) as storage:
        storage.write_draft(0, b"an abandoned draft")
        storage.write_draft(0, SNAPSHOT[:100])
        storage.write_draft(100, SNAPSHOT[100:])
        storage.publish_draft(2)
        storage.save(HEAD, ENTRIES, [(4, "a digest")])
    return directory


def read(directory, key):
    with contextlib.closing(DiskStorage(directory, key)) as storage:
        return storage.load(), storage.load_digests(), storage.read_snapshot(2, 0, 2**20)


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def found(directory, *words):
    return [word for word in words if any(word in data for data in contents(directory).values())]


@pytest.mark.parametrize(("old", "new"), [(None, KEY), (KEY, OTHER), (KEY, None)])
def test_a_conversion_keeps_everything_and_only_an_unencrypted_log_can_be_searched(tmp_path, old, new):
    directory, words = write(tmp_path / "raft", old), [b"a vote", b"entry number", b"a digest", b"snapshot's"]
    assert found(directory, *words) == ([] if old else words)

    conversion.convert(directory, old, new)

    assert read(directory, new) == SAVED
    assert found(directory, *words) == ([] if new else words)
    assert os.listdir(tmp_path) == ["raft"]


def test_a_missing_or_wrong_key_opens_no_file(tmp_path):
    before = contents(directory := write(tmp_path / "raft", KEY))

    with raises_code("encryption_key_missing"):
        DiskStorage(directory)
    with raises_code("encryption_key_wrong", "other.key"):
        DiskStorage(directory, OTHER)

    assert contents(directory) == before


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE entries SET body = (SELECT body FROM entries WHERE id = 3) WHERE id = 4",
        "UPDATE entries SET term = 1 WHERE id = 3",
        "UPDATE entries SET body = (SELECT body FROM other.entries WHERE id = 4) WHERE id = 4",
        "UPDATE entries SET term = 0, body = (SELECT body FROM digests) WHERE id = 4",
        "UPDATE entries SET body = CAST('a plain entry' AS BLOB) WHERE id = 5",
        "DELETE FROM entries WHERE id = 5",
        "UPDATE head SET saves = saves + 1",
        "PRAGMA user_version = 1",
    ],
)
def test_a_row_that_was_moved_or_changed_is_refused_although_its_checksum_fits(tmp_path, statement):
    directory, other = write(tmp_path / "raft", KEY), write(tmp_path / "other", KEY)
    with contextlib.closing(sqlite3.connect(directory / "log.db", isolation_level=None)) as database:
        database.create_function("crc", 3, sqlite._checksum)
        database.execute("ATTACH ? AS other", (str(other / "log.db"),))
        database.execute(statement)
        database.execute("UPDATE entries SET checksum = crc(id, term, body)")
        database.execute("UPDATE head SET checksum = crc(id, saves, body)")

    with raises_code("storage_damaged", "log.db"):
        read(directory, KEY)


def test_a_damaged_or_missing_salt_is_not_blamed_on_the_key(tmp_path):
    salt = write(tmp_path / "raft", KEY) / "log.salt"
    for damage in (lambda: salt.write_bytes(flipped(salt.read_bytes(), 30)), salt.unlink):
        damage()
        with raises_code("storage_damaged", "log.salt"):
            read(salt.parent, KEY)


def test_a_conversion_stops_at_another_logs_snapshot_and_leaves_the_log_as_it_was(tmp_path):
    directory = write(tmp_path / "raft", KEY)
    shutil.move(write(tmp_path / "other", KEY) / "snapshot-2", directory / "snapshot-2")
    before = contents(directory)

    with raises_code("storage_damaged", "snapshot-2"):
        conversion.convert(directory, KEY, OTHER)

    assert contents(directory) == before
    assert sorted(os.listdir(tmp_path)) == ["other", "raft"]


def test_an_erasure_leaves_no_trace_of_covered_or_truncated_entries_and_keeps_the_rest(tmp_path):
    directory, kept = tmp_path / "raft", [(b"<kept>", 301, 2)]
    head = HardState(2, None, 301, 301, Snapshot(300, 1))
    with contextlib.closing(DiskStorage(directory, create=True)) as storage:
        covered = [(b"<covered>" * (5000 if index % 2 else 1), index, 1) for index in range(1, 301)]
        storage.save(HardState(1, None, 0, 302), [*covered, (b"<truncated>", 301, 1), (b"<truncated>" * 999, 302, 1)])
        storage.schedule_erasure()
        storage.save(head, kept, [(300, "at the snapshot")])
    with contextlib.closing(DiskStorage(directory)) as storage:
        assert storage.is_erasure_scheduled
        storage.load()
        storage.save(head, [(b"<truncated>", 301, 1)])
        storage.save(head, kept)
        assert len(found(directory, b"<covered>", b"<truncated>")) == 2

        storage.erase(300)

        assert found(directory, b"<covered>", b"<truncated>", b"<kept>") == [b"<kept>"]
        assert min((directory / name).stat().st_blocks for name in ("log.db", "log.db-wal")) * 512 >= 2**20
    with contextlib.closing(DiskStorage(directory)) as storage:
        assert not storage.is_erasure_scheduled
        assert (storage.load(), storage.load_digests()) == ((head, kept), {300: "at the snapshot"})

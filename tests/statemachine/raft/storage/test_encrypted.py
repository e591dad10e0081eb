"""What a log's files give away: with a key, and after an erasure."""

import contextlib
import os
import shutil
import zlib

import pytest

from statemachine.protocol.encryption import Key
from statemachine.raft.storage import conversion, log_file
from statemachine.raft.storage.disk import DiskStorage
from statemachine.raft.storage.interface import HardState, Snapshot
from tests.errors import raises_code
from tests.fuzzing import flipped
from tests.statemachine.raft.storage.test_disk import saved_in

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
        return saved_in(storage), storage.load_digests(), storage.read_snapshot(2, 0, 2**20)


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


def records(directory):
    """A log's header, and the body of each of its records."""
    log, bodies = (directory / "log").read_bytes(), []
    offset = log_file._HEADER_BYTES
    while length := log_file._RECORD.unpack_from(log, offset)[1]:
        offset += log_file._RECORD.size + length
        bodies.append(log[offset - length : offset])
    return log[: log_file._HEADER_BYTES], bodies


def forge(directory, header, bodies):
    """Write a log whose checksums all fit, and delete its seal, as someone without the key could."""
    log, marker = header, log_file._HEADER.unpack_from(header)[-1]
    for body in bodies:
        log += log_file._RECORD.pack(marker, len(body), zlib.crc32(marker + len(log).to_bytes(8) + body)) + body
    (directory / "log").write_bytes(log)
    (directory / "log.seal").unlink()


@pytest.mark.parametrize("change", ["none", "repeat", "drop", "edit", "another log's", "plain record", "plain log"])
def test_a_record_that_was_moved_or_changed_is_refused_although_its_checksum_fits(tmp_path, change):
    header, (first, last) = records(directory := write(tmp_path / "raft", KEY))
    other, plain = records(write(tmp_path / "other", KEY)), records(write(tmp_path / "plain", None))
    forged = {
        "none": (header, [first, last]),
        "repeat": (header, [first, last, first]),
        "drop": (header, [last]),
        "edit": (header, [first, flipped(last, 40)]),
        "another log's": other,
        "plain record": (header, [first, plain[1][1]]),
        "plain log": plain,
    }

    forge(directory, *forged[change])

    with contextlib.nullcontext() if change == "none" else raises_code("storage_damaged", "raft/log "):
        assert read(directory, KEY) == SAVED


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
        storage.save(head, kept, [(300, "at the snapshot")])
    with contextlib.closing(DiskStorage(directory)) as storage:
        assert storage.needs_erasure
        storage.save(head, [(b"<truncated>", 301, 1)])
        storage.save(head, kept)
        assert len(found(directory, b"<covered>", b"<truncated>")) == 2

        storage.erase()

        assert found(directory, b"<covered>", b"<truncated>", b"<kept>") == [b"<kept>"]
        assert (directory / "log").stat().st_blocks * 512 >= 2**20
    with contextlib.closing(DiskStorage(directory)) as storage:
        assert not storage.needs_erasure
        assert (saved_in(storage), storage.load_digests()) == ((head, kept), {300: "at the snapshot"})

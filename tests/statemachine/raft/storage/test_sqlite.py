import contextlib
import shutil
import sqlite3

import pytest
from hypothesis import given, settings, strategies as st

from statemachine.kernel.errors import DiskFull, StorageError
from statemachine.raft.storage import sqlite
from statemachine.raft.storage.interface import HardState, Snapshot
from statemachine.raft.storage.sqlite import DiskStorage
from tests.errors import raises_code
from tests.fuzzing import flipped

WAL_HEADER, WAL_FRAME = 32, 24 + 4096
REFUSED = "refused"


def entries(first, last, term=1, size=20):
    return [(f"{index}/{term}".encode().ljust(size, b"."), index, term) for index in range(first, last + 1)]


def load(directory):
    with contextlib.closing(DiskStorage(directory)) as storage:
        return storage.load()


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "raft"


@pytest.fixture
def storage(directory):
    with contextlib.closing(DiskStorage(directory, create=True)) as storage:
        yield storage


class Specimen:
    """One log's files as a crash leaves them, with a write-ahead log, and as a clean stop does."""

    def __init__(self, directory):
        self._directory = directory
        with contextlib.closing(DiskStorage(directory, create=True)) as storage:
            storage.save(HardState(1, "a", 0, 30), entries(1, 30, size=200))
            storage.save(HardState(2, "b", 20, 26), entries(25, 26, term=2, size=6000))
            storage.save(HardState(3, "c", 26, 28), entries(27, 28, term=3))
            self.crashed = contents(directory)
            self.saved = storage.load()
        self.stopped = contents(directory)

    def lay_out(self, files):
        shutil.rmtree(self._directory)
        self._directory.mkdir()
        for name, data in files.items():
            (self._directory / name).write_bytes(data)
        return self._directory

    def outcome(self, files):
        """What these files load as, or `REFUSED` for an error that names the log."""
        try:
            return load(self.lay_out(files))
        except StorageError as error:
            assert str(self._directory / "log.db") in str(error)
            return REFUSED


@pytest.fixture(scope="module")
def specimen(tmp_path_factory):
    return Specimen(tmp_path_factory.mktemp("specimen") / "raft")


def test_a_new_log_is_empty_and_private(storage, directory):
    assert storage.load() == (HardState(), [])
    assert directory.stat().st_mode & 0o777 == 0o700


def test_what_was_saved_is_there_after_a_stop_or_a_crash(specimen):
    expected = entries(1, 24, size=200) + entries(25, 26, term=2, size=6000) + entries(27, 28, term=3)

    assert "log.db-wal" in specimen.crashed
    assert load(specimen.lay_out(specimen.stopped)) == (HardState(3, "c", 26, 28), expected)
    assert load(specimen.lay_out(specimen.crashed)) == (HardState(3, "c", 26, 28), expected)


def test_what_is_loaded_after_a_crash_no_longer_depends_on_a_write_ahead_log_that_may_be_unsynced(specimen):
    directory = specimen.lay_out(specimen.crashed)
    with contextlib.closing(DiskStorage(directory)) as storage:
        loaded, files = storage.load(), contents(directory)

    assert specimen.outcome(files | {"log.db-wal": b""}) == loaded


def test_a_log_can_be_truncated_after_a_restart_with_nothing_put_in_its_place(specimen):
    directory = specimen.lay_out(specimen.crashed)
    with contextlib.closing(DiskStorage(directory)) as storage:
        storage.load()
        storage.save(HardState(4, None, 0, 2), [])

    assert load(directory) == (HardState(4, None, 0, 2), entries(1, 2, size=200))


def test_only_entries_after_the_snapshot_are_loaded_even_one_past_the_logs_end(storage):
    storage.save(HardState(1, None, 0, 100), entries(1, 100))

    storage.save(HardState(1, None, 98, 100, Snapshot(98, 1)), [])
    assert storage.load()[1] == entries(99, 100)
    storage.save(HardState(2, None, 500, 501, Snapshot(500, 2)), entries(501, 501, term=2))
    assert storage.load()[1] == entries(501, 501, term=2)


def test_disk_use_stays_bounded_while_snapshots_follow_the_log(storage, directory):
    for last in range(20, 1001, 20):
        covered = max(0, last // 100 * 100 - 20)
        storage.save(HardState(1, None, last, last, Snapshot(covered, 1)), entries(last - 19, last, size=4000))
    storage.close()

    assert sum(map(len, contents(directory).values())) < 200 * 4000


@pytest.mark.parametrize(("saves", "first_kept"), [(1, 2), (20, 2), (40, 3), (300, 10)])
def test_small_saves_share_the_trimming_of_a_large_entry(storage, directory, saves, first_kept):
    storage.save(HardState(1, None, 9, 9), entries(1, 9, size=2**18))
    for last in range(10, 10 + saves):
        storage.save(HardState(1, None, 9, last, Snapshot(9, 1)), entries(last, last))
    storage.close()

    with contextlib.closing(sqlite3.connect(directory / "log.db")) as db:
        assert db.execute("SELECT min(id) FROM entries").fetchone() == (first_kept,)


def test_a_missing_log_is_not_replaced_by_an_empty_one(specimen):
    directory = specimen.lay_out({})

    with raises_code("storage_damaged", "log.db", "missing"):
        DiskStorage(directory)
    assert contents(directory) == {}


def test_creating_a_log_never_overwrites_one(specimen):
    directory = specimen.lay_out(specimen.stopped)

    with pytest.raises(StorageError, match="exists"):
        DiskStorage(directory, create=True)
    assert contents(directory) == specimen.stopped


def test_a_newer_format_is_refused_untouched(specimen):
    directory = specimen.lay_out({"log.db": specimen.stopped["log.db"]})
    with contextlib.closing(sqlite3.connect(directory / "log.db")) as newer_release:
        newer_release.execute(f"PRAGMA user_version = {sqlite.ENCRYPTED_FORMAT + 1}")
    before = contents(directory)

    with raises_code("format_too_new", "log.db", "format 3"):
        DiskStorage(directory)
    assert contents(directory) == before


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM head",
        "DELETE FROM entries WHERE id = 10",
        "DELETE FROM entries WHERE id = 28",
        "UPDATE entries SET term = 9 WHERE id = 10",
        "UPDATE entries SET body = 'text' WHERE id = 10",
        "DROP TABLE entries",
    ],
)
def test_damage_that_sqlite_cannot_see_is_refused(specimen, statement):
    directory = specimen.lay_out(specimen.stopped)
    with contextlib.closing(sqlite3.connect(directory / "log.db", isolation_level=None)) as database:
        database.execute(statement)

    assert specimen.outcome(contents(directory)) == REFUSED


def test_a_flipped_bit_in_any_frame_of_the_write_ahead_log_is_refused_not_taken_for_its_end(specimen):
    wal = specimen.crashed["log.db-wal"]

    for position in [0, *range(WAL_HEADER + 100, len(wal), WAL_FRAME)]:
        assert specimen.outcome(specimen.crashed | {"log.db-wal": flipped(wal, position)}) == REFUSED


def test_acknowledged_saves_that_are_torn_off_are_refused_at_every_start(specimen):
    directory = specimen.lay_out(specimen.crashed | {"log.db-wal": specimen.crashed["log.db-wal"][:-1]})

    for _ in range(2):
        with raises_code("storage_damaged", "log.db", "1 transactions"):
            load(directory)


def test_a_save_that_was_torn_before_it_returned_is_dropped_whole(storage, directory, specimen):
    storage.save(HardState(1, None, 0, 1), entries(1, 1))
    seal = contents(directory)["log.seal"]
    storage.save(HardState(2, "b", 0, 5), entries(1, 5, term=2, size=3000))
    files = contents(directory)

    torn = specimen.lay_out(files | {"log.seal": seal, "log.db-wal": files["log.db-wal"][:-2000]})

    assert load(torn) == (HardState(1, None, 0, 1), entries(1, 1))


@pytest.mark.parametrize("seal", [b"", bytes(12), b"\x7f" * 12])
def test_a_seal_that_a_power_loss_left_unwritten_or_torn_does_not_condemn_a_whole_log(specimen, seal):
    assert specimen.outcome(specimen.crashed | {"log.seal": seal}) == specimen.saved


def test_no_flipped_byte_of_the_databases_header_loads_as_other_data(specimen):
    database = specimen.stopped["log.db"]

    for position in range(108):
        damaged = flipped(database, position, 1)
        assert specimen.outcome(specimen.stopped | {"log.db": damaged}) in (REFUSED, specimen.saved)


@settings(max_examples=200)
@given(
    target=st.sampled_from([("stopped", "log.db"), ("crashed", "log.db"), ("crashed", "log.db-wal")]),
    page=st.integers(0, 30),
    offset=st.integers(0, 4095) | st.integers(0, 40) | st.integers(3800, 4095),  # SQLite's own structures are here.
    bit=st.sampled_from([*range(8), "tear"]),
)
def test_no_flipped_bit_or_torn_end_loads_as_other_data(specimen, target, page, offset, bit):
    files, name = getattr(specimen, target[0]), target[1]
    position = (page * 4096 + offset) % len(files[name])
    damaged = files[name][:position] if bit == "tear" else flipped(files[name], position, bit)

    assert specimen.outcome(files | {name: damaged}) in (REFUSED, specimen.saved)


def test_a_snapshot_is_written_in_pieces_and_a_new_draft_starts_afresh(storage):
    storage.write_draft(0, b"an abandoned draft")
    storage.write_draft(0, b"first ")
    storage.write_draft(6, b"second")
    storage.publish_draft(7)

    assert [storage.read_snapshot(7, offset, 8) for offset in (0, 8, 16)] == [b"first se", b"cond", b""]


@pytest.mark.parametrize(("is_linked", "left"), [(False, 2), (True, 9)])
def test_an_old_snapshot_is_freed_in_steps_unless_a_backup_links_to_it(
    storage, directory, monkeypatch, is_linked, left
):
    monkeypatch.setattr(sqlite, "_FREED_AT_ONCE", 2)
    storage.write_draft(0, b"123456789")
    storage.publish_draft(7)
    if is_linked:
        (directory.parent / "backup").hardlink_to(directory / "snapshot-7")

    with (directory / "snapshot-7").open("rb") as old:
        storage.prune_snapshots(8)

        assert len(old.read()) == left
    assert not list(directory.glob("snapshot*"))


def test_pruning_leaves_one_snapshot_and_a_missing_one_is_named(storage, directory):
    for index in (7, 70):
        storage.write_draft(0, b"data")
        storage.publish_draft(index)
    storage.write_draft(0, b"an abandoned draft")

    storage.prune_snapshots(70)

    assert [path.name for path in directory.glob("snapshot*")] == ["snapshot-70"]
    with raises_code("storage_damaged", "snapshot-7", "missing"):
        storage.read_snapshot(7, 0, 1)


def test_a_full_disk_is_not_called_damage_and_loses_nothing(storage, directory):
    storage.save(HardState(1, None, 0, 1), entries(1, 1))
    storage._db.execute("PRAGMA max_page_count = 4")

    with pytest.raises(DiskFull, match=str(directory)):
        storage.save(HardState(1, None, 0, 2), entries(2, 2, size=100_000))

    storage.close()
    assert load(directory) == (HardState(1, None, 0, 1), entries(1, 1))


def test_a_save_that_met_a_full_disk_can_be_repeated(storage, directory):
    storage._db.execute("PRAGMA max_page_count = 5")
    with pytest.raises(DiskFull):
        storage.save(HardState(1, None, 1, 1), entries(1, 1, size=100_000), [(1, "abc")])
    storage._db.execute("PRAGMA max_page_count = 1000")

    storage.save(HardState(1, None, 1, 1), entries(1, 1, size=100_000), [(1, "abc")])

    assert storage.load() == (HardState(1, None, 1, 1), entries(1, 1, size=100_000))
    assert storage.load_digests() == {1: "abc"}


def test_digests_are_dropped_with_their_entries_except_for_the_snapshots_own(storage):
    storage.save(HardState(1, None, 5, 5), entries(1, 5), [(index, f"d{index}") for index in range(1, 6)])

    storage.save(HardState(1, None, 5, 5, Snapshot(3, 1)), [])

    assert storage.load_digests() == {3: "d3", 4: "d4", 5: "d5"}


def test_a_log_with_no_table_of_digests_opens_and_gains_one(specimen):
    directory = specimen.lay_out(specimen.stopped)
    with contextlib.closing(sqlite3.connect(directory / "log.db", isolation_level=None)) as database:
        database.execute("DROP TABLE digests")

    with contextlib.closing(DiskStorage(directory)) as storage:
        head, _ = storage.load()
        assert storage.load_digests() == {}
        storage.save(head, [], [(26, "abc")])
        assert storage.load_digests() == {26: "abc"}

import contextlib
import errno
import os
import shutil
import threading
from unittest import mock

import pytest
from hypothesis import given, settings, strategies as st

from statemachine.kernel.errors import DiskFull, StorageError
from statemachine.raft.storage import disk, log_file
from statemachine.raft.storage.disk import DiskStorage
from statemachine.raft.storage.interface import HardState, Snapshot, stub_of
from statemachine.runtime import files
from statemachine.testing.simulator.disk import SimulatedDisk, SimulatedStorage
from tests.errors import raises_code
from tests.fuzzing import damaged, flipped

REFUSED = "refused"


def entries(first, last, term=1, size=20):
    return [(f"\0{index}/{term}".encode().ljust(size, b"."), index, term) for index in range(first, last + 1)]


def saved_in(storage):
    """The hard state, and the entries with their commands."""
    head, stubs = storage.load()
    whole = []
    while len(whole) < len(stubs):
        whole += storage.read_entries(stubs[len(whole)][1], 300)
    assert list(map(stub_of, whole[: len(stubs)])) == stubs
    return head, whole[: len(stubs)]


def load(directory):
    with contextlib.closing(DiskStorage(directory)) as storage:
        return saved_in(storage)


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
    """One log's files, and what they held before the last save."""

    def __init__(self, directory):
        self._directory = directory
        with contextlib.closing(DiskStorage(directory, create=True)) as storage:
            storage.save(HardState(1, "a", 0, 30), entries(1, 30))
            storage.save(HardState(2, "b", 20, 26), entries(25, 26, term=2, size=100))
            self.earlier, self.earlier_seal = saved_in(storage), contents(directory)["log.seal"]
            self.last_record = storage._log.end
            storage.save(HardState(3, "c", 26, 28), entries(27, 28, term=3))
            self.saved, self.end = saved_in(storage), storage._log.end
        self.files = contents(directory)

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
            assert str(self._directory / "log") in str(error)
            return REFUSED


@pytest.fixture(scope="module")
def specimen(tmp_path_factory):
    return Specimen(tmp_path_factory.mktemp("specimen") / "raft")


def test_a_new_log_is_empty_and_private(storage, directory):
    assert saved_in(storage) == (HardState(), [])
    assert directory.stat().st_mode & 0o777 == 0o700


def test_what_was_saved_is_there_after_a_restart(specimen):
    expected = entries(1, 24) + entries(25, 26, term=2, size=100) + entries(27, 28, term=3)

    assert load(specimen.lay_out(specimen.files)) == (HardState(3, "c", 26, 28), expected)


def test_a_last_save_that_may_be_only_in_the_page_cache_is_written_and_synced_before_it_is_loaded(specimen):
    directory, calls = specimen.lay_out(specimen.files), mock.Mock()

    with mock.patch.multiple(os, pwrite=(pwrite := mock.Mock(wraps=os.pwrite)), fdatasync=mock.DEFAULT) as patched:
        calls.attach_mock(pwrite, "pwrite")
        calls.attach_mock(patched["fdatasync"], "fdatasync")
        load(directory)

    last = specimen.files["log"][specimen.last_record : specimen.end]
    assert calls.mock_calls[:2] == [
        mock.call.pwrite(mock.ANY, last, specimen.last_record),
        mock.call.fdatasync(mock.ANY),
    ]


def test_a_log_can_be_truncated_after_a_restart_with_nothing_put_in_its_place(specimen):
    directory = specimen.lay_out(specimen.files)
    with contextlib.closing(DiskStorage(directory)) as storage:
        storage.save(HardState(4, None, 0, 2), [])

    assert load(directory) == (HardState(4, None, 0, 2), entries(1, 2))


def test_only_entries_after_the_snapshot_are_loaded_even_one_past_the_logs_end(storage):
    storage.save(HardState(1, None, 0, 100), entries(1, 100))

    storage.save(HardState(1, None, 98, 100, Snapshot(98, 1)), [])
    assert saved_in(storage)[1] == entries(99, 100)
    storage.save(HardState(2, None, 500, 501, Snapshot(500, 2)), entries(501, 501, term=2))
    assert saved_in(storage)[1] == entries(501, 501, term=2)


def test_a_missing_log_is_not_replaced_by_an_empty_one(specimen):
    directory = specimen.lay_out({})

    with raises_code("storage_damaged", "raft/log", "missing"):
        DiskStorage(directory)
    assert contents(directory) == {}


def test_creating_a_log_never_overwrites_one(specimen):
    directory = specimen.lay_out(specimen.files)

    with pytest.raises(StorageError, match="exists"):
        DiskStorage(directory, create=True)
    assert contents(directory) == specimen.files


def test_a_newer_format_is_refused_untouched(directory):
    with mock.patch.object(log_file, "FORMAT", 3):
        DiskStorage(directory, create=True).close()
    before = contents(directory)

    with raises_code("format_too_new", "raft/log ", "format 3"):
        DiskStorage(directory)
    assert contents(directory) == before


def test_a_flipped_bit_anywhere_is_refused_and_the_file_is_left_as_it_is(specimen):
    for position in range(0, specimen.end, 3):
        files = specimen.files | {"log": flipped(specimen.files["log"], position, position % 8)}

        assert specimen.outcome(files) == REFUSED
        assert contents(specimen._directory) == files


def test_damage_before_the_last_save_is_not_taken_for_the_logs_end_even_without_a_seal(specimen):
    for position in range(0, specimen.last_record, 3):
        assert (
            specimen.outcome(specimen.files | {"log": flipped(specimen.files["log"], position), "log.seal": b""})
            == REFUSED
        )


def test_acknowledged_saves_that_are_torn_off_are_refused_at_every_start(specimen):
    directory = specimen.lay_out(specimen.files | {"log": specimen.files["log"][: specimen.end - 1]})

    for _ in range(2):
        with raises_code("storage_damaged", "raft/log", "1 saves"):
            load(directory)


@pytest.mark.parametrize("missing", ["start", "middle", "end", "length"])
def test_a_save_that_was_torn_before_it_returned_is_dropped_whole_and_the_log_goes_on(specimen, missing):
    log = bytearray(specimen.files["log"])
    start = specimen.last_record + {"start": 0, "middle": 40}.get(missing, specimen.end - specimen.last_record - 20)
    log[start : None if missing == "length" else start + 20] = b"" if missing == "length" else bytes(20)
    directory = specimen.lay_out(specimen.files | {"log": log, "log.seal": specimen.earlier_seal})

    with contextlib.closing(DiskStorage(directory)) as storage:
        assert saved_in(storage) == specimen.earlier
        storage.save(HardState(4, None, 0, 26), [])

    assert load(directory) == (HardState(4, None, 0, 26), specimen.earlier[1])


def test_a_torn_save_leaves_no_trace_as_no_snapshot_would_lead_to_its_erasure(specimen):
    torn = flipped(specimen.files["log"], specimen.end - 1)
    directory = specimen.lay_out(specimen.files | {"log": torn, "log.seal": specimen.earlier_seal})

    assert load(directory) == specimen.earlier

    assert not any(contents(directory)["log"][specimen.last_record :])


@pytest.mark.parametrize("seal", [b"", bytes(12), b"\x7f" * 12, b"\xff" * 12])
def test_a_seal_that_a_power_loss_left_unwritten_or_torn_does_not_condemn_a_whole_log(specimen, seal):
    assert specimen.outcome(specimen.files | {"log.seal": seal}) == specimen.saved


@given(st.data())
def test_no_damaged_log_loads_as_other_data(specimen, data):
    log = data.draw(damaged(specimen.files["log"][: specimen.end]))

    assert specimen.outcome(specimen.files | {"log": log}) in (REFUSED, specimen.saved)


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(st.sampled_from([*["append"] * 3, "truncate", "snapshot", "erase", "open"]), st.integers(0, 5)),
        min_size=10,
    )
)
def test_any_saves_erasures_and_restarts_leave_what_the_simulated_disk_has(tmp_path_factory, steps):
    directory, model = tmp_path_factory.mktemp("steps") / "raft", SimulatedStorage(SimulatedDisk())
    with mock.patch.multiple(log_file, _GROWTH_BYTES=256, _PAGE_ITEMS=2, _RESERVE_BYTES=4096):
        storage = DiskStorage(directory, create=True)
        for term, (step, count) in enumerate(steps, 1):
            last, covered = model.disk.head.last_index, model.disk.head.snapshot.index
            if step == "erase":
                storage.erase()
                assert not storage.needs_erasure
            elif step == "open":
                storage.close()
                storage = DiskStorage(directory)
            else:
                covered += count * (step == "snapshot")
                kept = max(covered, last - 3 * (step == "truncate"))
                new = entries(kept + 1, kept + count, term)
                for each in (storage, model):
                    each.save(HardState(term, None, 0, kept + count, Snapshot(covered)), new, [(kept, f"d{term}")])
            assert saved_in(storage) == saved_in(model)
            assert storage.load_digests() == {i: digest for i, digest in model.load_digests().items() if i >= covered}
        storage.close()


def test_saves_that_are_made_during_an_erasure_are_kept(storage, directory):
    def erase_often():
        while not is_done.is_set():
            storage.erase()
            has_erased.set()

    is_done, has_erased = threading.Event(), threading.Event()
    storage.save(HardState(1, None, 9, 9, Snapshot(5, 1)), entries(1, 9))
    (eraser := threading.Thread(target=erase_often)).start()
    has_erased.wait()
    for last in range(10, 300):
        storage._worker.submit(storage.save, HardState(1, None, 9, last, Snapshot(5, 1)), entries(last, last)).result()
    is_done.set()
    eraser.join()
    storage.close()

    assert load(directory)[1] == entries(6, 299)


def test_no_save_succeeds_until_the_new_files_name_is_durable(storage):
    storage.save(HardState(1, None, 1, 1, Snapshot(1, 1)), entries(1, 1))

    with mock.patch.object(files, "sync_directory", side_effect=OSError(errno.ENOSPC, "full")):
        for step in (storage.erase, lambda: storage.save(HardState(2, None, 1, 1, Snapshot(1, 1)), [])):
            with pytest.raises(DiskFull):
                step()

    storage.save(HardState(3, None, 1, 1, Snapshot(1, 1)), [])
    assert storage.load()[0].term == 3


def test_disk_use_stays_bounded_while_snapshots_follow_the_log(storage, directory):
    for last in range(20, 1001, 20):
        covered = max(0, last // 100 * 100 - 20)
        storage.save(HardState(1, None, last, last, Snapshot(covered, 1)), entries(last - 19, last, size=4000))
        if storage.needs_erasure:
            storage.erase()
        assert sum(map(len, contents(directory).values())) < 150 * 4000


@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_save_that_fills_the_disk_halfway_loses_nothing_and_can_be_repeated(storage, directory, is_repeated):
    def write_half(descriptor, data, offset):
        if len(data) < 100_000:
            raise OSError(errno.ENOSPC, "full")
        return pwrite(descriptor, data[:70_000], offset)

    pwrite, large = os.pwrite, entries(2, 2, size=100_000)
    storage.save(HardState(1, None, 0, 1), entries(1, 1))
    with mock.patch.object(os, "pwrite", write_half), pytest.raises(DiskFull, match=str(directory)):
        storage.save(HardState(1, None, 0, 2), large)

    if is_repeated:
        storage.save(HardState(1, None, 0, 2), large)

    storage.close()
    assert load(directory) == (HardState(1, None, 0, 1 + is_repeated), entries(1, 1) + large * is_repeated)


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
    monkeypatch.setattr(disk, "_FREED_AT_ONCE", 2)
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


def test_digests_are_dropped_with_their_entries_except_for_the_snapshots_own(storage):
    storage.save(HardState(1, None, 5, 5), entries(1, 5), [(index, f"d{index}") for index in range(1, 6)])

    storage.save(HardState(1, None, 5, 5, Snapshot(3, 1)), [])

    assert storage.load_digests() == {3: "d3", 4: "d4", 5: "d5"}

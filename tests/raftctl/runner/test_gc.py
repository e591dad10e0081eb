"""Which tasks' directories the garbage collector deletes, and when."""

import shutil
import time

import pytest

from raftctl.runner.gc import GarbageCollector, TaskRetention
from raftctl.runner.task_directory import SHARED_ROOT, TaskDirectory
from statemachine.model.jobs.tasks import Report, TaskState


class EndedTasks:
    """Ended tasks on a disk that is low on space while more than `room` of them exist."""

    def __init__(self, root, state_store):
        self.root, self.state_store, self.room = root, state_store, 10_000
        root.mkdir()

    def add(self, task, age, *, unread=False, size=0):
        """Add a task that ended `age` seconds ago, or one that is still running if there is no age."""
        (self.root / task / "work").mkdir(parents=True)
        (self.root / task / "work/file").write_bytes(b"x" * size)
        with self.state_store.transaction():
            self.state_store.add({task: 0})
            if age is not None:
                self.state_store.end(Report(task, TaskState.SUCCEEDED), has_stdout=unread, has_files=False)
                self.state_store.settle([task], time.time() - age)

    def tasks(self):
        return {path.name for path in self.root.iterdir()}

    def collector(self, **retention):
        return GarbageCollector(self.root, self.state_store, TaskRetention(**retention))

    async def sweep(self, **retention):
        await self.collector(**retention).sweep()
        return self.tasks()


@pytest.fixture
def ended(tmp_path, state_store, monkeypatch):
    made = EndedTasks(tmp_path / "tasks", state_store)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (100, 0, 0 if len(made.tasks()) > made.room else 50))
    return made


async def test_old_tasks_are_collected_read_or_not_and_live_ones_never(ended):
    ended.add("old", 2000, unread=True)
    ended.add("young", 10)
    ended.add("live", None)

    assert await ended.sweep(seconds=1000) == {"young", "live"}
    assert ended.state_store.row("old").collected == "because of its age"


async def test_the_oldest_are_collected_past_the_count_but_not_before_they_are_read(ended):
    ended.add("unread", 40, unread=True)
    for age in (30, 20, 10):
        ended.add(f"aged{age}", age)

    assert await ended.sweep(tasks=2) == {"unread", "aged10"}

    ended.state_store.note_read("unread")
    assert await ended.sweep(tasks=1) == {"aged10"}


async def test_the_count_holds_across_pages(ended, monkeypatch):
    monkeypatch.setattr("raftctl.runner.gc._PAGE", 3)
    for age in range(11):
        ended.add(f"aged{age}", 100 * age)

    assert await ended.sweep(tasks=2, seconds=650) == {"aged0", "aged1"}


async def test_a_short_disk_takes_what_was_read_first_and_no_more_than_it_needs(ended):
    ended.add("unread", 9000, unread=True)
    ended.add("older", 8000)
    ended.add("newer", 7000)
    ended.room = 2

    assert await ended.sweep() == {"unread", "newer"}
    assert ended.state_store.row("older").collected == "because its disk was nearly full"


async def test_a_short_disk_spares_unread_results_and_what_would_free_nothing(ended):
    ended.add("fresh", 10, unread=True, size=2**20)
    ended.add("small", 1000)
    ended.add("large", 10, size=2**20)
    ended.add("neglected", 1000, unread=True, size=2**20)
    ended.room = 0

    assert await ended.sweep() == {"fresh", "neglected", "small"}


async def test_a_short_disk_under_other_users_tasks_takes_only_those(ended, monkeypatch):
    ended.add("own", 9000)
    ended.add("others", 8000)
    (others := TaskDirectory(ended.root / "others")).clear_work(shared=True)
    work = others.shared_work()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: (100, 0, 0 if path == SHARED_ROOT else 50))

    try:
        assert (await ended.sweep(), work.exists()) == ({"own"}, False)
    finally:
        others.remove()


async def test_collection_follows_no_link_that_a_task_has_left(ended, tmp_path):
    (precious := tmp_path / "precious").mkdir()
    (precious / "file").touch()
    ended.add("inner", 10)
    (ended.root / "inner/work/link").symlink_to(precious)
    ended.add("swapped", 10)
    shutil.rmtree(ended.root / "swapped/work")
    (ended.root / "swapped/work").symlink_to(precious)

    assert await ended.sweep(tasks=0) == set()
    assert (precious / "file").exists()


def test_a_restart_finds_half_collected_tasks_and_directories_with_no_row(ended):
    ended.add("half", 10)
    ended.state_store.collect(["half"], "because")
    (ended.root / "unlisted").mkdir()

    assert ended.collector().reconcile() == ["half"]
    assert ended.state_store.unsettled() == ["unlisted"]


@pytest.mark.thorough
async def test_a_task_that_nested_its_folders_deeply_is_measured_and_collected(ended, nest):
    ended.add("task", 600, size=2**20)
    nest(ended.root / "task/work")
    ended.room = 0

    assert await ended.sweep() == set()

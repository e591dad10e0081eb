"""Which tasks' directories the garbage collector deletes, and when."""

import asyncio
import shutil
import time
from types import SimpleNamespace

import pytest

from raftctl.runner.gc import GarbageCollector, TaskRetention
from raftctl.runner.output.receipts import ReceiptSender
from raftctl.runner.output.server import OutputServer
from raftctl.runner.task_directory import SHARED_ROOT, Launch, TaskDirectory
from statemachine.model.jobs.tasks import Report, TaskState
from statemachine.protocol.requests.cluster import ReadOutput
from statemachine.runtime.concurrency import running
from tests.raftctl.host import until

DAY = 86400


class EndedTasks:
    """Ended tasks on a disk that is low on space while more than `room` of them exist."""

    def __init__(self, root, state_store):
        self.root, self.state_store, self.room = root, state_store, 10_000
        root.mkdir()

    def add(self, task, age, *, unread=False, has_stderr=False, size=0):
        """Add a task that ended `age` seconds ago, or one that is still running if there is no age."""
        (self.root / task / "work").mkdir(parents=True)
        (self.root / task / "work/file").write_bytes(b"x" * size)
        with self.state_store.transaction():
            self.state_store.add({task: 0})
            if age is not None:
                report = Report(task, TaskState.SUCCEEDED)
                self.state_store.end(report, has_stdout=unread, has_files=False, has_stderr=has_stderr)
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


async def test_by_default_only_a_task_that_a_restored_cluster_does_not_know_is_collected_for_its_age(
    ended, monkeypatch
):
    async def follow(*_):
        yield
        await asyncio.Event().wait()

    async def read(_, asked):
        return [task for task in asked if task.startswith("unknown")], time.time()

    ended.add("recorded", 70 * DAY)
    ended.add("unknown-old", 8 * DAY, unread=True)
    ended.add("unknown-young", 6 * DAY, unread=True)
    monkeypatch.setattr("raftctl.runner.gc._UNKNOWN_TASK_INTERVAL", 0.05)

    async with running(ended.collector().run(SimpleNamespace(follow=follow, read=read), "node", [])):
        await until(lambda: "unknown-old" not in ended.tasks())
        assert ended.tasks() == {"recorded", "unknown-young"}

        monkeypatch.setattr("raftctl.runner.gc._UNKNOWN_TASK_AGE", 5 * DAY)
        await until(lambda: "unknown-young" not in ended.tasks())

    assert await ended.sweep() == {"recorded"}


@pytest.mark.parametrize("streams", [("stdout", "stderr"), ("stderr", "stdout")])
async def test_a_failed_task_is_kept_until_both_of_its_streams_have_been_read(ended, streams):
    ended.add("failed", 9000, unread=True, has_stderr=True)
    ended.room, server = 0, OutputServer(ended.root, ended.state_store, ReceiptSender(ended.state_store))

    for stream in streams:
        await server.read_output(ReadOutput("node", "failed", stream, 0, False, tail=1))
        assert await ended.sweep(tasks=0) == {"failed"}
        await server.read_output(ReadOutput("node", "failed", stream, 0, False))

    assert await ended.sweep(tasks=0) == set()


async def test_a_short_disk_takes_the_working_files_of_an_unread_failure_unless_they_are_results(ended):
    for task, outputs in (("scratch", []), ("results", ["file"])):
        ended.add(task, 10, has_stderr=True, size=2**20)
        TaskDirectory(ended.root / task).write_launch(Launch(task, ["false"], {}, outputs=outputs))
    ended.room = 0

    assert await ended.sweep() == {"scratch", "results"}
    assert list(ended.root.glob("*/work/file")) == [ended.root / "results/work/file"]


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

"""Files reach tasks through each node's cache, one to a task with `each_file`, and go when the tasks end."""

import os

import pytest

import statemachine as sm
from tests.system.faults.conftest import mount
from tests.system.faults.disks import MediumDisk
from tests.system.faults.host import require_root_and
from tests.system.harness import TIMEOUT, Cluster, eventually
from tests.system.jobs import many_files
from tests.system.jobs.scenarios import tree
from tests.system.runner.helpers import ended, started, stdout, submit

__all__ = ["mount"]

pytestmark = pytest.mark.thorough

MIB = 2**20


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("alone")) as made:
        yield made.add("--cpu", "4")


@pytest.fixture
def jobs(alone):
    with alone.connect() as client:
        yield client.jobs


def left_in(node, task):
    return sorted(os.listdir(node.data_dir / "tasks" / task.id / "work"))


def test_a_task_gets_only_its_own_file_or_folder(alone, tmp_path):
    for path in ("in/-n", "in/a b", "in/folder/x", "in/two\nlines", "shared"):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(path)
    script = '[ "$1" = "$RAFTCTL_ITEM" ] && find "$1" -type f -exec cat {} + && echo " $(ls -Ab | wc -l)"'
    (tmp_path / "shared").write_text(script)

    done = alone.run("run", "--each-file", "in/*", "--file", "shared", "--", "sh", "shared", "{}", cwd=tmp_path)

    assert done.stdout == "in/-n 2\nin/a b 2\nin/folder/x 2\nin/two\nlines 2\n"
    assert "quotes" in alone.run("run", "--each-file", "in/a b", "in/folder", "--", "cat", cwd=tmp_path, code=2).stderr
    assert "*.csv" in alone.run("run", "--each-file", "in/*.csv", "--", "cat", cwd=tmp_path, code=2).stderr


def test_a_rerun_uses_the_submitted_files_and_a_changed_file_is_an_edit(jobs, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("old")
    job = sm.Job(name="edited", command=["cat", "{}"], each_file=tmp_path / "*")

    def printed():
        iteration = jobs.wait("edited", TIMEOUT).iteration
        return {task.slot: stdout(jobs, task) for task in jobs.tasks("edited") if task.iteration == iteration}

    jobs.apply(job)
    assert printed() == {0: "old", 1: "old"}
    assert [change.action for change in jobs.plan(job)] == ["none"]
    (tmp_path / "b").write_text("new")
    jobs.rerun("edited")
    assert printed() == {0: "old", 1: "old"}
    assert [each.field for change in jobs.plan(job) for each in change.differences] == ["each_file"]
    jobs.apply(job)
    assert printed() == {0: "old", 1: "new"}


@pytest.mark.parametrize("user", [None, "nobody"])
def test_a_shipped_file_that_is_a_result_outlives_its_task_and_the_others_do_not(alone, jobs, tmp_path, user):
    if user:
        require_root_and()
    for name in ("log", "table"):
        (tmp_path / name).write_text(f"{name} ")
    script = "echo $RAFTCTL_SLOT | tee -a log >> table; cat table >> log"
    script += f"; ! ls {alone.data_dir}/file-cache" * bool(user)
    files = [tmp_path / "log", tmp_path / "table"]
    name = submit(jobs, script, files=files, outputs=["log"], completions=3, user=user)

    assert jobs.wait(name, TIMEOUT).state == "succeeded"

    jobs.fetch(name, tmp_path / "out")
    assert tree(tmp_path / "out") == {f"{slot}/log": f"log {slot}\ntable {slot}\n" for slot in range(3)}
    assert [left_in(alone, task) for task in jobs.tasks(name)] == [["log"]] * 3


def test_the_next_daemon_deletes_an_adopted_tasks_files_and_survives_a_damaged_cache(alone, jobs, tmp_path, gate):
    (tmp_path / "given").write_text("right")
    [task] = started(jobs, name := submit(jobs, gate.command("touch own"), files=[tmp_path / "given"]))
    alone.kill()
    cached = list((alone.data_dir / "file-cache").iterdir())
    assert cached
    for path in cached:
        path.write_text("wrong")
    gate.open()

    alone.start()

    assert (ended(jobs, name).state, left_in(alone, task)) == ("succeeded", ["own"])
    assert stdout(jobs, ended(jobs, submit(jobs, ["cat", "given"], files=[tmp_path / "given"]))) == "right"


def test_on_a_small_disk_tasks_take_turns_and_the_cache_gives_way(cluster, mount, tmp_path, gate):
    manager, disk = cluster.add(), mount(MediumDisk)
    manager.run("node", "cordon", manager.name)
    runner = cluster.add_runner("--cpu", "8", data_dir=disk.path / "node")
    (tmp_path / "large").write_bytes(os.urandom(30 * MIB))
    (other := disk.path / "other").write_bytes(bytes(int(disk.free_mib() - 87) * MIB))  # Two copies fit.
    with manager.connect() as client:
        jobs, files = client.jobs, [tmp_path / "large"]
        crowd = submit(jobs, gate.command("wc -c large"), files=files, completions=5, concurrency=5)
        gate.await_runs(2)
        eventually(lambda: "waits for room" in runner.log())
        eventually(lambda: "awaiting_room" in [reason.code for reason in jobs.why(crowd).details])
        gate.open()
        assert jobs.wait(crowd, TIMEOUT).state == "succeeded"
        assert not any("room" in (task.reason or "") for task in jobs.tasks(crowd))

        other.unlink()
        os.truncate(tmp_path / "large", 15 * MIB)
        ended(jobs, submit(jobs, ["true"], files=files))
        assert os.listdir(runner.data_dir / "file-cache")
        runner.restart()  # It reports its free space at once.
        room = int(disk.free_mib()) + 15 - 20 - 3  # A node keeps 20 MiB of this disk free.
        greedy = submit(jobs, f"fallocate -l {room - 1}M big; rm big", resources={"disk_space": room * MIB})
        assert ended(jobs, greedy).state == "succeeded"

        other.write_bytes(bytes(int(disk.free_mib() - 22) * MIB))
        assert "do not fit" in ended(jobs, submit(jobs, ["true"], files=files)).reason


def test_every_file_arrives_though_the_submitter_and_a_manager_die(cluster, tmp_path):
    many_files.checksum_through_two_deaths(cluster, tmp_path, 24)

"""What a node does when it restarts, and what keeps running while it or its managers are down."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from raftctl.runner.task_directory import TaskDirectory
from tests.system.faults.host import require_root_and
from tests.system.harness import TIMEOUT, eventually, is_alive
from tests.system.runner.helpers import ended, started, stdout, submit

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("reboots", [True, False])
def test_strangers_with_a_tasks_old_pids_and_socket_are_not_signalled_and_the_task_is_lost(tmp_path, reboots):
    require_root_and("unshare", "mount")
    namespace = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    command = [*namespace, sys.executable, "-m", "tests.system.runner.pid_reuse", tmp_path, str(reboots)]

    done = subprocess.run(command, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE, timeout=TIMEOUT, check=True)

    assert json.loads(done.stdout) == {"state": "lost", "untouched": [True, True], "dialled": False}


def test_a_sidecar_is_stopped_on_restart_if_the_exit_was_recorded_and_nobody_told_it(jobs, runner, gate, tmp_path):
    (note := tmp_path / "sidecar").touch()
    deaf = ["setsid", "--wait", "sh", "-c", f"trap '' TERM; echo $$ > {note}; exec sleep 600"]
    name = submit(jobs, gate.command("exit 7"), sidecars=[{"name": "deaf", "command": deaf}], stop={"grace": 600})
    directory = TaskDirectory(runner.data_dir / "tasks" / started(jobs, name)[0].id)
    sidecar, supervisor = int(eventually(note.read_text)), psutil.Process(directory.supervisor().pid)
    gate.open()
    eventually(directory.exit)
    runner.kill()
    supervisor.kill()
    eventually(lambda: not directory.is_locked())
    assert is_alive(sidecar)

    runner.start()

    assert (ended(jobs, name).exit_code, is_alive(sidecar), len(gate.runs())) == (7, False, 1)


def test_unfinished_siblings_of_a_finished_task_carry_on(jobs, runner, gate, tmp_path):
    script = f'[ "$RAFTCTL_SLOT" = 0 ] || until [ -e {tmp_path}/later ]; do sleep 0.05; done'
    first, second = started(jobs, name := submit(jobs, gate.command(script), completions=2, concurrency=2), 2)
    runner.kill()
    gate.open()
    eventually(lambda: not is_alive(first.pid))

    runner.start()

    eventually(lambda: jobs.tasks(name)[0].state == "succeeded")
    assert is_alive(second.pid)
    (tmp_path / "later").touch()
    assert (jobs.wait(name, TIMEOUT).completed, len(gate.runs())) == (2, 2)


def test_with_no_manager_tasks_go_on_and_results_wait_even_across_a_restart(jobs, manager, runner, gate):
    [task] = started(jobs, name := submit(jobs, gate.command("echo out; exit 7")))
    manager.kill()
    runner.kill()
    runner.spawn("start", "--foreground", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    runner.identify()

    eventually(lambda: runner.check("tasks").detail == "1 running")
    gate.open()
    eventually(lambda: runner.check("tasks").detail == "0 running")
    manager.start()

    assert ended(jobs, name).exit_code == 7
    eventually(runner.is_healthy)
    assert (b"".join(jobs.output(task.id, patient=True)), len(gate.runs())) == (b"out\n", 1)


@pytest.fixture
def replaced(cluster, tmp_path):
    """A runner that was declared down under two tasks, whose replacements have succeeded on the manager."""
    manager = cluster.add("--node-ttl", "3s", "--cpu", "2")
    manager.run("node", "cordon", manager.name)
    runner = cluster.add_runner("--cpu", "2")
    script = f'[ "$RAFTCTL_ATTEMPT" != 1 ] || until [ -e {tmp_path}/end$RAFTCTL_SLOT ]; do sleep 0.05; done'
    with manager.connect() as client:
        tasks = started(client.jobs, name := submit(client.jobs, script, completions=2, lost_after=0), 2)
        runner.kill()
        manager.run("node", "uncordon", manager.name)
        assert client.jobs.wait(name, TIMEOUT).completed == 2
        yield client.jobs, name, runner, tasks


def test_a_node_that_was_declared_down_stops_what_was_replaced_and_counts_no_slot_twice(replaced, tmp_path):
    jobs, name, runner, (late, lingering) = replaced
    (tmp_path / "end0").touch()
    eventually(lambda: not is_alive(late.pid))
    assert is_alive(lingering.pid)

    runner.start()

    eventually(lambda: not is_alive(lingering.pid))
    assert ended(jobs, submit(jobs, ["true"], constraints={"node": runner.name})).state == "succeeded"
    assert [task.state for task in jobs.tasks(name)] == ["lost", "succeeded"] * 2
    assert jobs.inspect(name).completed == 2


def test_a_job_that_was_removed_while_its_node_was_down_is_stopped_and_collected(replaced):
    jobs, name, runner, tasks = replaced
    for task in tasks:  # So that they are still ending when the node first hears of the removal.
        psutil.Process(task.pid).parent().suspend()
    jobs.remove(name)

    runner.start()
    for task in tasks:
        psutil.Process(task.pid).parent().resume()

    eventually(lambda: not any((runner.data_dir / "tasks" / task.id).exists() for task in tasks))
    assert not any(is_alive(task.pid) for task in tasks)


def test_a_node_keeps_only_as_many_ended_tasks_as_it_was_told_to(cluster):
    node = cluster.add("--keep-tasks", "1")
    node.run("run", "--name", "many", "--completions", "3", "--", "true")

    node.restart()

    eventually(lambda: len(list((node.data_dir / "tasks").iterdir())) == 1)
    assert node.run("job", "logs", "many", code=1).stderr.count("because it keeps only so many") == 2


def test_a_damaged_state_store_is_named_and_deleting_it_reruns_nothing(jobs, runner, gate):
    finished = ended(jobs, submit(jobs, "echo earlier"))
    started(jobs, name := submit(jobs, gate.command("exit 7")))
    runner.stop()
    database = runner.data_dir / "tasks.db"
    database.write_bytes(database.read_bytes()[:4096].ljust(database.stat().st_size, b"\xff"))

    last_error = runner.run("start", code=1).stderr
    assert f"cannot use {database}" in last_error
    assert "delete tasks.db*" in last_error
    for path in runner.data_dir.glob("tasks.db*"):
        path.unlink()
    runner.start()
    gate.open()

    assert (ended(jobs, name).exit_code, len(gate.runs()), stdout(jobs, finished)) == (7, 1, "earlier\n")

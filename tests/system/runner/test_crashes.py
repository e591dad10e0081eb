"""A real daemon is killed at each step of a task's life, and at random."""

import itertools
import signal
import subprocess
import sys

import psutil
import pytest

from raftctl.runner.task_directory import TaskDirectory
from tests.system.harness import TIMEOUT, eventually
from tests.system.runner import crashing_daemon, trials
from tests.system.runner.helpers import ended, started, stdout, submit

pytestmark = pytest.mark.thorough

STEPS = list(crashing_daemon.STEPS)
COLLECTION = STEPS[STEPS.index("reported but uncollected") :]
UNCLAIMED = "between spawn and claim"
SCRIPT = "echo out; exit 7"


def start_doomed(node, step):
    node.kill()
    command = [sys.executable, "-P", crashing_daemon.__file__, step, *node.command("start", "--foreground")]
    daemon = subprocess.Popen(command, env=node.env, stdin=subprocess.DEVNULL)
    eventually(node.status)
    return daemon


def assert_true_result(jobs, name, gate):
    task = ended(jobs, name)
    assert (task.state, task.exit_code, stdout(jobs, task), len(gate.runs())) == ("failed", 7, "out\n", 1)
    return task


@pytest.mark.parametrize("step", [step for step in STEPS if step not in (*COLLECTION, UNCLAIMED)])
def test_a_daemon_killed_at_any_step_runs_the_payload_once_and_reports_its_exit_code(jobs, runner, gate, step):
    daemon = start_doomed(runner, step)
    if step != "running but unreported":
        gate.open()
    name = submit(jobs, gate.command(SCRIPT))
    assert daemon.wait(TIMEOUT) == -signal.SIGKILL

    runner.start()
    gate.open()

    assert_true_result(jobs, name, gate)


@pytest.mark.parametrize("step", crashing_daemon.SHORT_STEPS)
def test_a_daemon_killed_among_short_tasks_runs_each_once_and_within_the_concurrency(
    jobs, runner, gate, tmp_path, step
):
    (log := tmp_path / "log").touch()
    slow = f"case $RAFTCTL_SLOT in 1[01]) {gate.command()[-1]};; esac"  # These two hold up those behind them.
    script = f"echo 1 $RAFTCTL_SLOT >> {log}; {slow}; echo $RAFTCTL_SLOT; echo -1 $RAFTCTL_SLOT >> {log}"
    daemon = start_doomed(runner, step)
    if "given back" not in step:
        gate.open()
    name = submit(jobs, script, completions=40, concurrency=2)
    assert daemon.wait(TIMEOUT) == -signal.SIGKILL

    runner.start()
    gate.open()

    assert jobs.wait(name, TIMEOUT).state == "succeeded"
    changes, tasks = [tuple(map(int, line.split())) for line in log.read_text().splitlines()], jobs.tasks(name)
    assert sorted(slot for change, slot in changes if change > 0) == list(range(40))
    assert max(itertools.accumulate(change for change, _ in changes)) <= 2
    assert [(task.attempt, stdout(jobs, task)) for task in tasks] == [(1, f"{slot}\n") for slot in range(40)]


@pytest.mark.parametrize("fate", [signal.SIGCONT, signal.SIGKILL], ids=["late", "never"])
def test_a_daemon_killed_between_spawn_and_claim_runs_the_payload_once(jobs, runner, gate, fate):
    daemon = start_doomed(runner, UNCLAIMED)
    [spawner] = psutil.Process(daemon.pid).children()
    gate.open()
    name = submit(jobs, gate.command(SCRIPT))
    assert daemon.wait(TIMEOUT) == -signal.SIGKILL

    runner.start()
    directory = TaskDirectory(runner.data_dir / "tasks" / jobs.tasks(name)[0].id)
    assert (directory.is_locked(), directory.is_claimed()) == (True, False)
    spawner.send_signal(fate)

    assert_true_result(jobs, name, gate)


@pytest.mark.parametrize("ends_meanwhile", [False, True])
def test_a_daemon_killed_under_a_running_task_reports_its_exit_code(jobs, runner, gate, ends_meanwhile):
    [task] = started(jobs, name := submit(jobs, gate.command(SCRIPT)))
    runner.kill()
    if ends_meanwhile:
        gate.open()
        eventually(TaskDirectory(runner.data_dir / "tasks" / task.id).final_state)
    assert jobs.tasks(name)[0].state == "running"

    runner.start()
    gate.open()

    assert_true_result(jobs, name, gate)


@pytest.mark.parametrize("step", COLLECTION)
def test_a_daemon_killed_during_collection_finishes_it_and_reruns_nothing(jobs, runner, gate, step):
    daemon = start_doomed(runner, step)
    gate.open()
    task = assert_true_result(jobs, name := submit(jobs, gate.command(SCRIPT)), gate)
    jobs.remove(name)
    assert daemon.wait(TIMEOUT) == -signal.SIGKILL

    runner.start()

    assert ended(jobs, submit(jobs, ["true"])).state == "succeeded"
    eventually(lambda: not (runner.data_dir / "tasks" / task.id).exists())
    assert len(gate.runs()) == 1


def test_each_slot_runs_once_while_a_daemon_is_killed_every_second(cluster):
    assert trials.random_kills(cluster, slots=200, seed=1)["kills"] >= 2

"""`task exec` runs a command as a part of a task, and as nothing more."""

import os
import random
import secrets
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import statemachine as sm
from tests.system.harness import TIMEOUT, eventually
from tests.system.terminal import Terminal

pytestmark = pytest.mark.thorough


def start(client, node, **fields):
    name = f"job-{secrets.token_hex(3)}"
    client.jobs.submit(sm.Job(name=name, command=["sleep", "600"], constraints={"node": node.name}, **fields))
    return eventually(lambda: next((task for task in client.jobs.tasks(name) if task.state == "running"), None))


def first_line(process):
    return next(process.output())[1].decode().strip()


def is_gone(pid):
    return not psutil.pid_exists(int(pid))


@pytest.fixture
def task(client, pair):
    return start(client, pair[1])


def test_a_command_has_the_tasks_directory_variables_and_cgroups_and_its_event_has_no_argument(manager, client, pair):
    client.secrets.put("password", b"hunter2")
    task = start(client, pair[1], secrets={"PASSWORD": "password"}, resources={"memory": "256MiB"})
    script = 'echo $PASSWORD $RAFTCTL_TASK; pwd -P; cat /proc/self/cgroup; ls /proc/$$/fd; echo "$0" >&2; exit 7'

    done = manager.run("task", "exec", task.id[:8], "--", "sh", "-c", script, "private-word", code=7)

    with open(f"/proc/{task.pid}/cgroup") as cgroups:
        assert done.stdout == f"hunter2 {task.id}\n{psutil.Process(task.pid).cwd()}\n{cgroups.read()}0\n1\n2\n"
    assert done.stderr == "private-word\n"
    [event] = (each for each in client.events(subject=task.job) if each.code == "task_exec")
    assert task.id[:8] in event.message
    assert "private-word" not in event.message + manager.log() + pair[1].log()
    assert "command not found" in manager.run("task", "exec", task.id, "no-such-program", code=127).stderr


def test_pipes_carry_any_bytes(manager, task):
    data = random.Random(1).randbytes(5 * 2**20)

    assert manager.run("task", "exec", task.id, "cat", input=data, text=False).stdout == data
    assert manager.run("task", "exec", task.id, "--", "head", "-c", "3", input=data, text=False).stdout == data[:3]


def test_a_command_whose_output_is_not_read_waits_and_loses_nothing(client, task):
    with client.jobs.exec(task.id, "echo $$; read go; exec head -c 20000000 /dev/zero") as process:
        command = psutil.Process(int(first_line(process)))
        process.write(b"\n")
        eventually(lambda: command.name() == "head" and command.status() == psutil.STATUS_SLEEPING)

        assert command.io_counters().write_chars < 2**20
        assert sum(len(data) for _, data in process.output()) == 20_000_000


def test_a_terminal_is_resized_and_takes_ctrl_c(manager, task):
    script = "trap 'stty size' WINCH; trap 'exit 9' INT; tty; echo $TERM; stty size; while :; do sleep 0.05; done"
    with Terminal(manager, "task", "exec", task.id, "--", "sh", "-c", script, columns=91) as terminal:
        assert terminal.read("24 91").split()[0].startswith("/dev/pts/")
        terminal.resize(30, 100)
        assert terminal.read("30 100").split()[1:] == ["xterm", "24", "91", "30", "100"]
        terminal.type(b"\x03")
        assert terminal.wait() == 9


def test_a_signal_to_the_client_reaches_the_command(manager, task):
    script = "trap 'exit 5' TERM; cat; while :; do sleep 0.05; done"
    with manager.spawn("task", "exec", task.id, "--", "sh", "-c", script, stdin=subprocess.PIPE) as running:
        running.stdin.write("ready\n")
        running.stdin.close()
        assert running.stdout.readline() == "ready\n"
        running.send_signal(signal.SIGTERM)
        assert running.wait(TIMEOUT) == 5


def test_every_process_of_a_command_ends_with_its_client_and_the_task_runs_on(client, task):
    with client.jobs.exec(task.id, "(setsid sleep 600 & echo $!); sleep 600") as process:
        detached = first_line(process)
        assert not is_gone(detached)

    eventually(lambda: is_gone(detached))
    assert client.jobs.inspect_task(task.id).state == "running"


def test_a_command_ends_with_its_task_and_does_not_use_up_the_grace_period(manager, client, pair):
    task = start(client, pair[1], stop={"grace": "1h"})
    with client.jobs.exec(task.id, "trap '' TERM; echo $$; exec sleep 600") as process, ThreadPoolExecutor() as pool:
        pid, waiting = first_line(process), pool.submit(process.wait)
        client.jobs.stop(task.job)

        assert waiting.result(TIMEOUT) == 137
    assert client.jobs.wait(task.job, TIMEOUT).state == "stopped"
    assert is_gone(pid)
    with pytest.raises(sm.Conflict, match="not running"), client.jobs.exec(task.id, "true"):
        pass


def test_an_operator_may_enter_a_task_on_a_runner_but_not_an_admins_on_a_manager(manager, client, task):
    on_manager, operator = start(client, manager), manager.as_user("operator", "ada")

    assert operator.run("task", "exec", task.id, "echo", "in").stdout == "in\n"
    for user, target in ((operator, on_manager), (manager.as_user("writer"), task)):
        with user.connect() as remote, pytest.raises(sm.Denied), remote.jobs.exec(target.id, "true"):
            pass
    assert [(each.subject, each.user) for each in client.events(kind="job") if each.user == "ada"] == [
        (task.job, "ada")
    ]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a task as another user")
def test_on_a_manager_an_operator_enters_only_a_task_that_was_started_confined(manager, client):
    with manager.as_user("operator").connect() as operator:
        own, admins = start(operator, manager, user="nobody"), start(client, manager, user="nobody")
        with operator.jobs.exec(own.id, "echo $(id -un) $(grep NoNewPrivs /proc/self/status)") as process:
            assert first_line(process) == "nobody NoNewPrivs: 1"
        fields = {"command": ["sleep", "600"], "constraints": {"node": manager.name}, "user": "nobody"}
        [change] = operator.jobs.apply(sm.Job(name=admins.job, retries=1, **fields), force=True)
        assert change.effect == "in_place"

        with pytest.raises(sm.Denied, match="not confined"), operator.jobs.exec(admins.id, "true"):
            pass

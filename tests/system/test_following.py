"""While `run` waits: what it shows, and what becomes of the job when it is interrupted."""

import os
import pty
import select
import signal

import pytest

from tests.system.harness import TIMEOUT, is_alive


@pytest.fixture
def terminal():
    ends = pty.openpty()
    yield ends
    for end in ends:
        os.close(end)


def read_until(screen, wanted):
    shown = b""
    while wanted not in shown:
        assert select.select([screen], [], [], TIMEOUT)[0], shown
        shown += os.read(screen, 2**16)
    return shown


def test_a_single_tasks_output_streams_as_it_comes(node, gate):
    run = node.spawn("run", "--", "sh", "-c", 'echo early; echo warning >&2; "$@"', "sh", *gate.command("echo late"))

    assert (run.stdout.readline(), run.stderr.readline()) == ("early\n", "warning\n")
    gate.open()

    assert run.communicate(timeout=TIMEOUT) == ("late\n", "")


def test_a_terminal_shows_a_progress_bar_and_a_pipe_does_not(node, gate, terminal):
    screen, device = terminal
    job = "run", "--completions", 4, "--concurrency", 2, "--", *gate.command("echo done")
    run = node.spawn(*job, stderr=device, env=node.env | {"TERM": "xterm", "COLUMNS": "80"})

    assert "━".encode() in read_until(screen, b"0/4 done, 2 running")
    gate.open()

    assert run.communicate(timeout=TIMEOUT)[0] == "done\n" * 4
    piped = node.run(*job).stderr
    assert piped.startswith("Job ") and "\x1b" not in piped


def test_ctrl_c_stops_the_job(node, gate):
    run = node.spawn("run", "--name", "interrupted", "--completions", 2, "--", *gate.command())
    gate.await_runs(2)

    run.send_signal(signal.SIGINT)

    assert run.communicate(timeout=TIMEOUT) == ("", "Stopping job interrupted.\n")
    assert run.returncode == 130
    assert not any(is_alive(pid) for _, _, pid in gate.runs())
    assert node.json("job", "inspect", "interrupted")["state"] == "stopped"


def test_a_hang_up_leaves_the_job_running(node, gate):
    run = node.spawn("run", "--name", "abandoned", "--", *gate.command("echo finished"))
    gate.await_runs()

    run.send_signal(signal.SIGHUP)

    assert "raftctl job wait abandoned" in run.communicate(timeout=TIMEOUT)[1]
    gate.open()
    node.run("job", "wait", "abandoned")
    assert node.run("job", "logs", "abandoned").stdout == "finished\n"


def test_a_reader_that_leaves_ends_run_without_a_traceback(node, gate):
    run = node.spawn("run", "--name", "unread", "--completions", 3, "--", *gate.command("echo unread"))
    run.stdout.close()
    gate.open()

    [message] = run.communicate(timeout=TIMEOUT)[1].splitlines()

    assert "raftctl job logs unread" in message
    assert run.returncode == 1


@pytest.mark.thorough
def test_run_that_loses_its_node_says_how_to_pick_the_job_up(cluster, gate):
    node = cluster.add()
    run = node.spawn("run", "--name", "orphan", "--request-timeout", "2s", "--", *gate.command())
    gate.await_runs()

    node.kill()

    assert "raftctl job wait orphan" in run.communicate(timeout=TIMEOUT)[1]
    assert run.returncode == 4


@pytest.mark.thorough
def test_run_carries_on_through_a_restart_of_its_node(cluster, gate):
    node = cluster.add()
    run = node.spawn("run", "--request-timeout=1m", "--", "sh", "-c", 'echo one; "$@"', "sh", *gate.command("echo two"))
    assert run.stdout.readline() == "one\n"

    node.kill()
    node.start()
    gate.open()

    assert run.communicate(timeout=TIMEOUT) == ("two\n", "")
    assert run.returncode == 0


@pytest.mark.thorough
def test_logs_on_a_node_that_is_away_are_reported_missing(cluster):
    near, _, far = cluster.form(3).nodes
    near.run("run", "--name", "stranded", "--node", far.name, "--", "echo", "hello")
    far.stop()

    done = near.run("job", "logs", "stranded", "--request-timeout", "2s", code=1)

    assert "output of slot 0 is missing: its node, n3, is not reachable" in done.stderr

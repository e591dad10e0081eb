"""What becomes of batch jobs, and of the commands that follow them, when a runner goes silent."""

import contextlib
import signal

import pytest

import statemachine as sm
from tests.system.harness import TIMEOUT, eventually, is_alive
from tests.system.jobs.scenarios import die_for_good, tree
from tests.system.runner.helpers import started

pytestmark = pytest.mark.thorough


@pytest.fixture
def manager(cluster):
    """A manager that runs no tasks, and calls a node down after 2 s."""
    node = cluster.add("--node-ttl", "2s")
    node.run("node", "cordon", node.name)
    return node


@pytest.fixture
def runner(cluster, manager):
    return cluster.add_runner("--cpu", "4")


@pytest.fixture
def jobs(manager):
    with manager.connect() as client:
        yield client.jobs


def await_down(manager, runner):
    eventually(lambda: {node["name"]: node["state"] for node in manager.json("node", "ls")}[runner.name] == "down")


@contextlib.contextmanager
def following(manager, folder, *arguments):
    """Run a command whose requests time out after a second. Yields it with the files of its stdout and stderr."""
    out, err = folder / f"{arguments[0]}.out", folder / f"{arguments[0]}.err"
    with (
        out.open("w") as stdout,
        err.open("w") as stderr,
        manager.spawn("--request-timeout", "1s", *arguments, stdout=stdout, stderr=stderr) as process,
    ):
        try:
            yield process, out, err
        finally:
            process.kill()


def test_a_runner_that_is_paused_past_its_ttl_has_nothing_rerun(manager, runner, jobs, gate, tmp_path):
    script = f'[ "$RAFTCTL_SLOT" = 0 ] || until [ -e {tmp_path}/later ]; do sleep 0.05; done'
    jobs.submit(sm.Job(name="work", command=gate.command(script), completions=2))
    short, long = started(jobs, "work", 2)

    runner.pause()
    gate.open()
    eventually(lambda: not is_alive(short.pid))
    await_down(manager, runner)
    runner.resume()

    eventually(lambda: jobs.inspect("work").completed == 1)
    assert is_alive(long.pid)
    (tmp_path / "later").touch()
    assert jobs.wait("work", TIMEOUT).completed == 2
    assert ([task.id for task in jobs.tasks("work")], len(gate.runs())) == ([short.id, long.id], 2)


def test_status_and_why_name_a_node_that_is_down_and_removing_it_ends_the_wait(cluster, manager, runner, jobs, gate):
    jobs.submit(sm.Job(name="work", command=gate.command()))
    started(jobs, "work")
    other = cluster.add_runner()
    assert manager.json("status")["down_nodes"] == []

    die_for_good(cluster, runner)
    gate.open()
    await_down(manager, runner)

    eventually(lambda: [reason.code for reason in jobs.why("work").details] == ["awaiting_node"])
    assert f"node rm {runner.name}" in manager.run("job", "why", "work").stdout
    for node in (manager, other):
        assert node.json("status")["down_nodes"] == [runner.name]
        assert any("down" in line and runner.name in line for line in node.run("status").stdout.splitlines())
    manager.run("node", "rm", runner.name)
    assert jobs.wait("work", TIMEOUT).state == "succeeded"


def test_a_node_that_returns_without_its_tasks_has_them_rerun_at_once(cluster, manager, runner, jobs, gate):
    jobs.submit(sm.Job(name="work", command=gate.command(), lost_after="1h"))
    started(jobs, "work")
    die_for_good(cluster, runner)
    gate.open()
    await_down(manager, runner)

    runner.start()

    assert jobs.wait("work", TIMEOUT).state == "succeeded"
    assert [task.state for task in jobs.tasks("work")] == ["lost", "succeeded"]


def test_stopping_a_job_does_not_wait_for_a_node_that_is_down_and_says_what_may_still_run(manager, runner, jobs, gate):
    jobs.submit(sm.Job(name="work", command=gate.command()))
    [task] = started(jobs, "work")
    runner.kill()
    await_down(manager, runner)

    stopped = manager.run("job", "stop", "work")
    manager.run("job", "rm", "work")

    assert runner.name in stopped.stdout + stopped.stderr
    runner.start()
    eventually(lambda: not is_alive(task.pid))


def test_run_resumes_a_streamed_output_where_it_was(manager, runner, gate, tmp_path):
    command = "sh", "-c", 'echo before; exec "$@"', "sh", *gate.command("echo during")
    with following(manager, tmp_path, "run", "--", *command) as (run, out, err):
        eventually(lambda: out.read_text() == "before\n")
        runner.pause()
        gate.open()
        eventually(lambda: f"output from node {runner.name}" in err.read_text())
        runner.resume()

        assert (run.wait(TIMEOUT), out.read_text(), len(gate.runs())) == (0, "before\nduring\n", 1)


def test_run_and_logs_fetch_the_results_of_slots_that_ended_before_an_outage(manager, runner, jobs, gate, tmp_path):
    options = "--name", "work", "--completions", "3", "--output", "slot", "--collect", tmp_path / "results"
    command = gate.command("echo $RAFTCTL_SLOT | tee slot")
    with following(manager, tmp_path, "run", *options, "--", *command) as (run, out, err):
        gate.await_runs(3)
        run.send_signal(signal.SIGSTOP)
        gate.open()
        jobs.wait("work", TIMEOUT)
        runner.kill()
        await_down(manager, runner)
        run.send_signal(signal.SIGCONT)
        with following(manager, tmp_path, "job", "logs", "--follow", "work") as (logs, logs_out, logs_err):
            eventually(lambda: all(f"output from node {runner.name}" in each.read_text() for each in (err, logs_err)))
            manager.fails("output_missing", "job", "logs", "work", naming=[runner.name])
            runner.start()

            assert (logs.wait(TIMEOUT), logs_out.read_text()) == (0, "0\n1\n2\n")
        assert (run.wait(TIMEOUT), out.read_text()) == (0, "0\n1\n2\n")
    assert tree(tmp_path / "results") == {f"{slot}/slot": f"{slot}\n" for slot in range(3)}


def test_run_moves_on_to_the_next_attempt_after_lost_after(cluster, manager, runner, gate, tmp_path):
    command = gate.command("echo $RAFTCTL_ATTEMPT")
    with following(manager, tmp_path, "run", "--lost-after", "4s", "--", *command) as (run, out, _):
        gate.await_runs(1)
        die_for_good(cluster, runner)
        gate.open()
        manager.run("node", "uncordon", manager.name)

        assert (run.wait(TIMEOUT), out.read_text()) == (0, "2\n")

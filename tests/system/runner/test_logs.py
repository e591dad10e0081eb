"""`task logs`, `job logs` and `task inspect`."""

import hashlib
import sys

import pytest

from tests.system.harness import TIMEOUT
from tests.system.runner.helpers import ended, started, submit


@pytest.fixture
def jobs(node):
    with node.connect() as client:
        yield client.jobs


@pytest.mark.thorough
def test_logs_picks_a_stream_and_its_last_lines(node, jobs):
    sidecar = {"name": "helper", "command": "echo aside; echo too >&2; touch said"}
    script = "until [ -e said ]; do sleep 0.02; done; seq 5; seq 11 13 >&2"
    task = ended(jobs, name := submit(jobs, script, sidecars=[sidecar]))

    assert node.run("task", "logs", task.id[:8], "--tail", "2").stdout == "4\n5\n"
    assert node.json("task", "logs", task.id, "--stderr") == {"id": task.id, "stderr": "11\n12\n13\n"}
    assert node.run("job", "logs", name, "--stderr", "--tail", "1").stdout == "13\n"
    assert node.run("task", "logs", task.id, "--sidecar", "helper").stdout == "aside\ntoo\n"
    assert "has no sidecar called 'other'" in node.run("task", "logs", task.id, "--sidecar", "other", code=1).stderr


def test_following_a_task_prints_as_it_comes_and_ends_with_it(node, jobs, gate):
    [task] = started(jobs, submit(jobs, ["sh", "-c", 'echo early; exec "$@"', "sh", *gate.command("echo late")]))

    with node.spawn("task", "logs", "--follow", task.id) as logs:
        first = logs.stdout.readline()
        gate.open()

        assert (first, logs.stdout.read(), logs.wait(TIMEOUT)) == ("early\n", "late\n", 0)


def test_following_a_job_prints_each_slots_lines_whole_and_once(node, jobs, gate):
    script = 'printf "early $RAFTCTL_SLOT\\nla"; exec "$@"'
    name = submit(
        jobs, ["sh", "-c", script, "sh", *gate.command("echo te $RAFTCTL_SLOT")], completions=3, concurrency=2
    )

    with node.spawn("job", "logs", "--follow", name) as logs:
        first = {logs.stdout.readline(), logs.stdout.readline()}
        gate.open()

        assert first == {"early 0\n", "early 1\n"}
        assert sorted(logs.stdout.read().splitlines()) == ["early 2", "late 0", "late 1", "late 2"]
        assert logs.wait(TIMEOUT) == 0


def test_inspect_tells_a_tasks_story_and_links_its_attempts(node, jobs):
    jobs.wait(name := submit(jobs, 'sleep 600 & [ "$RAFTCTL_ATTEMPT" = 2 ]', retries=1), TIMEOUT)
    first, second = jobs.tasks(name)

    assert [step["message"] for step in node.json("task", "inspect", first.id[:8])["story"]] == [
        f"made for slot 0 of job {name}",
        f"placed on {first.node}",
        f"started, as process {first.pid}",
        "failed: exit code 1",
        "it left 1 process behind, to be stopped",
        f"replaced by task {second.id[:8]}",
    ]
    assert f"after task {first.id[:8]} (failed: exit code 1)" in node.run("task", "inspect", second.id).stdout


@pytest.mark.thorough
def test_output_on_a_node_that_is_away_is_named_as_missing_and_the_rest_is_printed(cluster):
    manager, runner = cluster.add("--cpu", "1"), cluster.add_runner("--cpu", "1")
    manager.run("run", "--name=spread", "--cpu=1", "--completions=2", "--", "sh", "-c", "echo $RAFTCTL_NODE")
    [away] = [task for task in manager.json("task", "ls") if task["node"] == runner.name]
    runner.kill()

    whole, single = manager.run("job", "logs", "spread", code=1), manager.run("task", "logs", away["id"], code=1)

    assert (whole.stdout, single.stdout) == (f"{manager.name}\n", "")
    for done in (whole, single):
        assert f"slot {away['slot']} is missing: its node, {runner.name}, is not reachable" in done.stderr


@pytest.mark.thorough
def test_a_batch_task_prints_100_mb_and_all_of_it_arrives(cluster):
    def digest_of(*arguments):
        with manager.spawn(*arguments, text=False) as command:
            digest = hashlib.file_digest(command.stdout, "sha256").hexdigest()
            assert command.wait(TIMEOUT) == 0, command.stderr.read()
        return digest

    manager, runner = cluster.add(), cluster.add_runner()
    script = "head -c 101M /dev/urandom | tee printed; sha256sum < printed >&2"

    streamed = digest_of("run", "--name=big", "--node", runner.name, "--", "sh", "-c", script)

    printed = manager.run("job", "logs", "big", "--stderr").stdout.split()[0]
    assert (streamed, digest_of("job", "logs", "big")) == (printed, printed)


@pytest.mark.thorough
def test_what_a_python_task_printed_before_its_timeout_is_in_the_log(node):
    script = "print('so far'); import time; time.sleep(600)"

    assert node.run("run", "--timeout=3s", "--", sys.executable, "-S", "-c", script, code=1).stdout == "so far\n"


def test_a_job_that_sets_pythonunbuffered_keeps_its_value(node):
    script = "import sys; print(sys.stdout.write_through)"

    assert node.run("run", "--", sys.executable, "-S", "-c", script).stdout == "True\n"
    assert node.run("run", "--env=PYTHONUNBUFFERED=", "--", sys.executable, "-S", "-c", script).stdout == "False\n"

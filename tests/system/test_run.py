"""`raftctl run`: its options, and what it prints."""

import json
import os

import pytest

from tests.system.harness import TIMEOUT, eventually


def test_output_is_in_slot_order_though_the_first_slot_ends_last(node, tmp_path):
    last = tmp_path / "5"
    script = f"[ $RAFTCTL_SLOT = 0 ] && until [ -e {last} ]; do sleep 0.05; done; touch {tmp_path}/$RAFTCTL_SLOT"
    script += "; echo $RAFTCTL_SLOT; echo noise >&2"

    done = node.run("run", "--name", "ordered", "--completions", 6, "--concurrency", 2, "--", "sh", "-c", script)

    assert done.stdout == "0\n1\n2\n3\n4\n5\n"
    assert node.run("job", "logs", "ordered").stdout == done.stdout


def test_an_item_stays_one_argument_and_is_never_code(node):
    items = ["two words", "$(echo code); `id`", "-n", "*", 'it\'s "quoted"', "{}", "naïve ☃"]

    done = node.run("run", "--each", "-", "--", "printf", r"[%s]\n", "<{}>", input="\n\n".join(items))

    assert done.stdout.splitlines() == [f"[<{item}>]" for item in items]


def test_an_item_is_in_the_environment_and_is_not_appended(node, tmp_path):
    (tmp_path / "items").write_text("a b\nc\n")

    done = node.run("run", "--each", tmp_path / "items", "--", "sh", "-c", 'echo "$RAFTCTL_ITEM $#"', "sh")

    assert done.stdout == "a b 0\nc 0\n"


def test_an_empty_list_is_a_job_with_nothing_to_do(node):
    done = node.run("run", "--each", "-", "--", "false", input="\n")

    assert "has no items" in done.stderr


def test_a_task_gets_its_own_variables_and_none_of_the_daemons_secrets(cluster):
    cluster.env |= {"CLOUD_SECRET": "hunter2", "LANG": "C.UTF-8"}
    node = cluster.add()

    output = node.run("run", "--name", "env", "--env", "GREETING=a=b c", "--", "env").stdout

    seen = dict(line.split("=", 1) for line in output.splitlines())
    assert len(bytes.fromhex(seen.pop("RAFTCTL_LINEAGE"))) == 16
    assert {name: value for name, value in seen.items() if not name.startswith(("LC_", "TZ", "LANGUAGE"))} == {
        "PYTHONUNBUFFERED": "1",
        **{name: cluster.env[name] for name in ("PATH", "HOME", "LANG")},
        "GREETING": "a=b c",
        "RAFTCTL_JOB": "env",
        "RAFTCTL_SLOT": "0",
        "RAFTCTL_ATTEMPT": "1",
        "RAFTCTL_TASK": node.json("task", "ls")[0]["id"],
        "RAFTCTL_NODE": "n1",
    }


def test_shipped_files_are_all_that_is_in_the_working_directory(node, tmp_path):
    (tmp_path / "data/deep").mkdir(parents=True)
    (tmp_path / "data/deep/blob").write_bytes(blob := os.urandom(3 * 2**20))
    (tmp_path / "show").write_text("#!/bin/sh\nfind . -type f | sort; cat data/deep/blob\n")
    (tmp_path / "show").chmod(0o755)

    done = node.run("run", "--file", "show", "--file", "data/", "--", "./show", cwd=tmp_path, text=False)

    assert done.stdout == b"./data/deep/blob\n./show\n" + blob


@pytest.mark.thorough
def test_only_the_last_attempts_output_is_printed(node):
    third_time_lucky = "--retries", 2, "--", "sh", "-c", "echo $RAFTCTL_ATTEMPT; [ $RAFTCTL_ATTEMPT = 3 ]"

    assert node.run("run", "--completions", 2, *third_time_lucky).stdout == "3\n3\n"
    assert node.run("run", *third_time_lucky).stdout == "3\n"


def test_failed_slots_are_listed_and_the_others_still_run(node):
    done = node.run("run", "--each", "-", "--", "sh", "-c", 'echo "$1"; exit "$1"', "sh", "{}", input="0\n3\n0", code=1)

    assert done.stdout == "0\n3\n0\n"
    assert "slot 1 failed" in done.stderr and "exit code 3" in done.stderr
    assert "1 of 3 slots failed" in done.stderr


def test_an_attempt_that_takes_too_long_fails(node):
    done = node.run("run", "--name", "slow", "--timeout", "0.2s", "--retries", 1, "--", "sleep", "600", code=1)

    assert "timed out" in done.stderr
    assert [task["state"] for task in node.json("task", "ls", "slow")] == ["failed", "failed"]


def test_json_replaces_the_output_with_the_job(node):
    job = node.json("run", "--completions", 2, "--", "echo", "not json")

    assert job == node.json("job", "inspect", job["name"])
    assert (job["state"], job["completed"]) == ("succeeded", 2)


@pytest.mark.thorough
def test_a_name_can_be_used_again_only_once_its_job_has_ended(node, gate):
    node.run("run", "--detach", "--name", "nightly", "--", *gate.command())
    node.fails("job_not_ended", "run", "--name", "nightly", "--", "true", naming=["nightly"])
    gate.open()
    node.run("job", "wait", "nightly")

    assert node.run("run", "--name", "nightly", "--", "echo", "again").stdout == "again\n"
    assert node.json("job", "inspect", "nightly")["iteration"] == 2


def test_a_node_takes_no_more_than_it_has_room_for(node, gate):
    run = node.spawn(
        "run", "--format=json", "--name=roomy", "--node=n3", "--cpu=1", "--completions=3", "--", *gate.command()
    )
    gate.await_runs(2)

    job = eventually(lambda: (job := node.json("job", "inspect", "roomy"))["reason"] and job)
    assert (job["running"], job["pending"]) == (2, 1)
    assert "1 lacks 1 core that other tasks have taken" in job["reason"]

    gate.open()
    assert json.loads(run.communicate(timeout=TIMEOUT)[0])["completed"] == 3
    assert {name for _, name, _ in gate.runs()} == {"n3"}


@pytest.mark.thorough
def test_a_job_that_fits_nowhere_says_why_it_waits(node):
    run = node.spawn("run", "--name", "greedy", "--memory", "900TiB", "--", "true")

    assert "3 nodes lack 900 TiB" in run.stderr.readline()

    node.run("job", "stop", "greedy")
    assert "stopped after 0 of 1" in run.communicate(timeout=TIMEOUT)[1]
    assert run.returncode == 1


def test_a_log_past_64_mib_is_cut_loudly(shared, node):
    far = shared.leader().name
    script = f'[ "$RAFTCTL_SLOT" = 1 ] || head -c {2**26 + 1} /dev/zero >&2'
    node.run("run", "--name=long-log", "--node", far, "--completions=2", "--", "sh", "-c", script)

    done = node.run("job", "logs", "long-log", "--stderr", code=1, text=False)

    assert len(done.stdout) == 2**26 + 1 - 2**23
    assert b"stderr was cut: 8,388,608 bytes after the first 8,388,608 were not kept" in done.stderr

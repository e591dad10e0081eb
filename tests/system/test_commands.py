"""What the commands print, since scripts are written against it."""

import base64
import datetime
import json
import subprocess

import pytest

from tests.system.harness import RAFTCTL, eventually, is_alive


def test_status_describes_the_node_and_its_cluster(shared, node):
    status = node.json("status")

    assert status["node"] == {
        "id": node.id,
        "name": node.name,
        "address": node.address,
        "pid": node.pid,
        "role": "manager",
        "state": "ready",
        "version": node.run("--version").stdout.split()[1],
    }
    assert (status["leader"], status["failure_tolerance"], status["healthy"]) == (shared.leader().name, 1, True)
    assert min(status["term"], status["applied_index"]) > 0
    assert {tuple(check) for check in status["checks"]} == {("name", "ok", "detail")}
    assert "3 of 3 managers answer" in node.run("status").stdout


def test_node_ls_lists_every_manager_and_marks_the_leader(shared, node):
    listed, leader = node.json("node", "ls"), shared.leader()

    assert [(n["id"], n["name"], n["address"], n["leader"]) for n in listed] == [
        (n.id, n.name, n.address, n is leader) for n in shared.nodes
    ]
    assert {(n["role"], n["state"], n["gateway"], bool(n["version"])) for n in listed} == {
        ("manager", "ready", None, True)
    }
    assert node.run("node", "ls").stdout.count("(leader)") == 1


def test_invite_gives_a_code_for_an_hour(node):
    invite = node.json("invite")

    left = datetime.datetime.fromisoformat(invite["expires_at"]) - datetime.datetime.now(datetime.UTC)
    assert (invite["peer"], invite["role"]) == (node.address, "manager")
    assert datetime.timedelta(minutes=50) < left <= datetime.timedelta(hours=1)
    assert invite["code"] not in node.log()


def test_check_shows_one_digest_for_all_managers(node):
    found = node.json("check")

    assert found["consistent"] and found["index"] > 0
    assert sorted(found["digests"]) == ["n1", "n2", "n3"]
    assert len(set(found["digests"].values())) == 1


def test_leadership_moves_to_another_manager_or_to_one_named_by_its_id(shared, node):
    first = shared.leader()

    assert node.json("leader", "transfer")["leader"] == shared.leader().name != first.name
    assert first.json("leader", "transfer", first.id[:8])["leader"] == shared.leader().name == first.name
    assert first.json("leader", "transfer", first.name)["leader"] == first.name
    node.fails("not_found", "leader", "transfer", "nowhere", naming=["nowhere"])


def test_a_value_comes_back_byte_for_byte_through_any_node(shared):
    first, second, third = shared.nodes
    value = bytes(range(256))

    first.run("kv", "put", "bytes/all", "-", input=value, text=False)
    second.run("kv", "put", "bytes/é", "plain")

    assert third.run("kv", "get", "bytes/all", text=False).stdout == value
    assert base64.b64decode(third.json("kv", "get", "bytes/all")["value"]) == value
    assert first.run("kv", "ls", "bytes/").stdout == "bytes/all\nbytes/é\n"


def test_a_removed_key_is_not_found(node):
    node.run("kv", "put", "doomed", "")
    node.run("kv", "rm", "doomed")

    node.fails("not_found", "kv", "get", "doomed", naming=["doomed"])
    node.fails("not_found", "kv", "rm", "doomed", naming=["doomed"])


def test_a_value_over_the_limit_is_refused(node):
    node.fails("too_large", "kv", "put", "large", "-", input="x" * (3 * 2**19 + 1), naming=["1.5 MiB"])


@pytest.mark.parametrize("line", ["{options} node ls", "node {options} ls", "node ls {options}"])
def test_common_options_go_before_or_after_the_subcommand(node, line):
    options = f"-d {node.data_dir.name} --format json --request-timeout 1m"
    env = node.env | {"RAFTCTL_DATA_DIR": "overridden"}

    output = subprocess.check_output(
        [RAFTCTL, *line.format(options=options).split()], env=env, cwd=node.data_dir.parent
    )

    assert len(json.loads(output)) == 3


def test_the_environment_picks_the_data_directory(node):
    env = node.env | {"RAFTCTL_DATA_DIR": str(node.data_dir)}

    assert node.address in subprocess.check_output([RAFTCTL, "status"], env=env, text=True)


@pytest.mark.thorough
def test_a_detached_job_can_be_followed_from_another_node(shared, gate):
    first, second, third = shared.nodes
    name = first.run("run", "--detach", "--node", "n1", "--", *gate.command("echo out; echo err >&2")).stdout.strip()
    [(_, _, pid)] = gate.await_runs()

    [task] = eventually(lambda: [task for task in second.json("task", "ls", name) if task["state"] == "running"])
    expected = {"job": name, "iteration": 1, "slot": 0, "attempt": 1, "node": "n1", "exit_code": None, "pid": pid}
    assert task.items() >= expected.items()
    job = second.json("job", "inspect", name)
    counts = {"completed": 0, "failed": 0, "running": 1, "pending": 0}
    assert job.items() >= {"name": name, "kind": "batch", "state": "running", "reason": None, **counts}.items()
    assert job in second.json("job", "ls")
    second.fails("timeout", "job", "wait", name, "--timeout", "0.1s", naming=[f"job {name}", "0.1s"])

    gate.open()

    assert third.json("job", "wait", job["id"][:10])["state"] == "succeeded"
    assert third.run("job", "logs", name).stdout == "out\n"
    assert third.json("job", "logs", "--stderr", name) == [{"slot": 0, "stderr": "err\n"}]
    assert task["id"][:8] in third.run("task", "ls").stdout


def test_job_stop_ends_its_tasks_and_starts_no_more(node, gate):
    node.run("run", "--detach", "--name", "halted", "--completions", 9, "--concurrency", 2, "--", *gate.command())
    gate.await_runs(2)

    stopped = node.json("job", "stop", "halted")

    assert (stopped["state"], stopped["running"], stopped["pending"]) == ("stopped", 0, 0)
    assert [is_alive(pid) for _, _, pid in gate.runs()] == [False, False]
    node.fails("job_failed", "job", "wait", "halted", naming=["stopped", "0 of 9"])


@pytest.mark.parametrize("command", ["job inspect", "job logs", "job wait", "job stop", "task ls"])
def test_a_job_that_does_not_exist_is_not_found(node, command):
    node.fails("not_found", *command.split(), "imaginary", naming=["imaginary"])


def test_a_removed_jobs_name_runs_the_new_command_and_not_the_old(node):
    assert node.run("run", "--name", "again", "--", "echo", "old").stdout == "old\n"

    node.run("job", "rm", "again")

    node.run("job", "inspect", "again", code=1)
    assert node.run("run", "--name", "again", "--", "echo", "new").stdout == "new\n"


def test_a_write_can_depend_on_the_keys_revision(node):
    revision = node.json("kv", "put", "guarded", "1", "--if-revision", 0)["revision"]

    assert "not absent" in node.run("kv", "put", "guarded", "2", "--if-revision", 0, code=1).stderr
    node.run("kv", "rm", "guarded", "--if-revision", revision + 1, code=1)
    assert node.run("kv", "get", "guarded").stdout == "1"
    node.run("kv", "rm", "guarded", "--if-revision", revision)


def test_a_jobs_text_has_only_the_fields_of_its_kind_and_counts_in_good_english(node, tmp_path):
    node.run("run", "--name", "single", "--output", "made", "--", "touch", "made")

    assert "rollout" not in node.run("job", "inspect", "single").stdout
    assert "Fetched 1 file of 1 slot " in node.run("job", "fetch", "single", tmp_path).stderr
    assert node.run("job", "retention").stdout.split()[-2:] == ["age", "7d"]


@pytest.mark.thorough
def test_a_wait_that_runs_out_says_what_for_and_where_to_look(node):
    node.run("apply", "-f", "-", input="{name: huge, kind: service, command: sleep 9, resources: {cpu: 999}}")

    told = node.run("job", "wait", "huge", "--timeout", "2s", code=1).stderr
    node.run("job", "stop", "huge")

    assert "service huge was not healthy within 2s" in told
    assert "raftctl job why huge" in told


@pytest.mark.thorough
def test_stop_says_that_tasks_are_left_running(cluster, gate):
    node = cluster.add()
    node.run("run", "--detach", "--", *gate.command())
    gate.await_runs()

    assert "It has 1 task still running, which `raftctl stop --kill-tasks` ends" in node.run("stop").stderr
    assert "may fail" not in node.run("status", code=1).stdout
    assert "still running" not in node.run("stop", "--kill-tasks").stderr


@pytest.mark.parametrize("noun", ["kv", "secret"])
def test_a_mistyped_option_is_neither_stored_nor_repeated(node, noun):
    for words in (["typo", "--fromat"], ["--fromat=json", "typo"], ["typo", "-xfromat"]):
        told = node.run(noun, "put", *words, code=2).stderr
        assert "put -- before" in told
        assert "fromat" not in told
    assert "typo" not in node.run(noun, "ls").stdout


@pytest.mark.parametrize("words", [["-5"], ["-.5"], ["-1e-3"], ["--", "--format"], ["--request-timeout=9", "-0.5"]])
def test_a_value_may_be_a_negative_number_or_follow_two_dashes(node, words):
    node.run("kv", "put", "signed", *words)

    assert node.run("kv", "get", "signed").stdout == words[-1]


def test_a_pipe_that_brings_nothing_does_not_wipe_a_secret(node):
    node.run("secret", "put", "precious", "value")

    node.fails("empty_input", "secret", "put", "precious", "-", input="", exit_code=2)
    assert not node.json("secret", "put", "precious", "value")["changed"]
    assert node.json("secret", "put", "precious", "")["changed"]


def test_a_job_file_on_stdin_is_named_in_errors_and_its_files_are_in_the_current_directory(node, tmp_path):
    (tmp_path / "items").write_text("a\nb\n")
    job = "name: piped\ncommand: [echo]\n"

    assert node.json("plan", "-f", "-", input=job + "each: items", cwd=tmp_path)["changed"]
    node.fails("invalid", "apply", "-f", "-", input=job + "retrys: 1", exit_code=2, naming=["standard input, line 3"])

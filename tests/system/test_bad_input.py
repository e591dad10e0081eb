"""Bad input gets a message that names the cause and the right exit code, and leaves nothing half made."""

import json
import signal
import socket
import subprocess

import pytest

import statemachine as sm
from statemachine.protocol.join_code import JoinCode
from tests.system.harness import TIMEOUT, eventually


@pytest.fixture
def refused_join(shared, cluster):
    """Tries a join that must fail with this error code, and leave no trace."""

    def attempt(code, peer, join_code, *options, **expected):
        joiner = cluster.node("joiner")
        joiner.fails(code, "join", peer, "--code", join_code, "--listen", joiner.listen, *options, **expected)
        assert not joiner.data_dir.exists()
        assert joiner.listen.removesuffix("0") not in shared.nodes[0].run("node", "ls").stdout

    return attempt


@pytest.fixture
def invite(node):
    with node.connect() as client:
        return client.nodes.invite()


@pytest.fixture
def bound_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


def address_of(bound):
    return "{}:{}".format(*bound.getsockname())


def test_a_code_with_the_wrong_secret_is_refused(refused_join, invite):
    wrong = JoinCode.parse(invite.code)._replace(secret=bytes(16)).text()

    refused_join("join_code_unknown", invite.peer, wrong)


@pytest.mark.thorough
def test_a_code_for_another_cluster_is_refused(refused_join, invite):
    foreign = JoinCode.parse(invite.code)._replace(fingerprint=bytes(20)).text()

    refused_join("join_code_wrong_cluster", invite.peer, foreign)


def test_a_cut_code_is_called_incomplete(refused_join, invite):
    refused_join("join_code_incomplete", invite.peer, invite.code[:-5], exit_code=2)


@pytest.mark.thorough
def test_a_used_code_is_refused(refused_join, cluster):
    first, second = cluster.add(), cluster.node()
    invite = first.json("invite")
    second.run("join", invite["peer"], "--code", invite["code"], "--listen", second.listen)

    refused_join("join_code_used", invite["peer"], invite["code"])
    assert len(first.json("node", "ls")) == 2


@pytest.mark.thorough
def test_an_expired_code_is_refused(node, cluster):
    invite, joiner = node.json("invite", "--ttl", "1s"), cluster.node()

    def refusal():  # The name is taken, so an attempt that comes too early is refused as well.
        join = "join", invite["peer"], "--code", invite["code"], "--name", node.name, "--listen", joiner.listen
        return joiner.run("--format", "json", *join, code=1).stderr

    eventually(lambda: json.loads(refusal())["code"] == "join_code_expired")
    assert not joiner.data_dir.exists()


def test_a_name_that_is_taken_is_refused(refused_join, invite):
    refused_join("node_clash", invite.peer, invite.code, "--name", "n1", naming=["name", "n1"])


def test_an_unreachable_peer_is_named(refused_join, invite, bound_port):
    peer = address_of(bound_port)

    refused_join("unavailable", peer, invite.code, exit_code=3, naming=[peer, "nothing listens"])


def test_ctrl_c_during_a_join_leaves_no_daemon_behind(cluster, invite, bound_port):
    bound_port.listen()
    bound_port.settimeout(TIMEOUT)
    joiner = cluster.node()
    join = joiner.spawn("join", address_of(bound_port), "--code", invite.code, "--listen", joiner.listen)

    with bound_port.accept()[0]:
        join.send_signal(signal.SIGINT)
        join.communicate(timeout=TIMEOUT)

        assert join.returncode == 130
        assert not cluster.processes.members()
        assert not joiner.data_dir.exists()


def test_a_join_without_a_code_says_where_to_get_one(cluster, invite):
    cluster.node().fails("invalid", "join", invite.peer, exit_code=2, naming=["raftctl invite"])


def test_a_port_in_use_is_named(cluster, bound_port):
    bound_port.listen()
    node = cluster.node()

    address = address_of(bound_port)

    node.fails("cannot_listen", "bootstrap", "--listen", address, naming=[address, "Address already in use"])

    assert not node.data_dir.exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--node-ttl", "0"], "TTL"),
        (["--name", "no spaces"], "name"),
        (["--advertise", "0.0.0.0"], "advertise"),
        (["--request-timeout", "0"], "above zero"),
        (["--label", "node=other"], "label"),
    ],
)
def test_a_bootstrap_with_a_bad_option_makes_nothing(cluster, options, cause):
    node = cluster.node()

    assert cause in node.run("bootstrap", "--listen", node.listen, *options, code=2).stderr
    assert not node.data_dir.exists()


def test_a_directory_that_holds_other_files_is_left_alone(cluster):
    node = cluster.node()
    node.data_dir.mkdir()
    (node.data_dir / "thesis.txt").touch()

    assert "holds other files" in node.run("bootstrap", "--listen", node.listen, code=2).stderr
    assert [path.name for path in node.data_dir.iterdir()] == ["thesis.txt"]


@pytest.mark.parametrize(
    ("arguments", "cause", "code"),
    [
        (["--each", "absent.txt", "--", "true"], "cannot read absent.txt: No such file", 2),
        (["--file", "absent.py", "--", "true"], "cannot ship absent.py: No such file", 2),
        (["--each", "-", "--", "sh", "-c", "echo {}"], '"$RAFTCTL_ITEM"', 2),
        (["--each", "-", "--completions", "2", "--", "true"], "cannot go with --completions", 2),
        (["--timeout", "soon", "--", "true"], "not a duration", 2),
        (["--node", "nowhere", "--", "true"], "nowhere", 1),
        ([], "missing argument", 2),
    ],
)
def test_a_bad_run_submits_nothing(node, tmp_path, arguments, cause, code):
    done = node.run("run", "--name", "refused", *arguments, code=code, input="item\n", cwd=tmp_path)

    assert cause in done.stderr
    with node.connect() as client, pytest.raises(sm.NotFound):
        client.jobs.inspect("refused")


def test_a_command_that_does_not_exist_is_named(node):
    done = node.run("run", "--", "no-such-program", code=1)

    assert "cannot run no-such-program: command not found" in done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--", "./mine.sh"], "which lacks ./mine.sh. Ship it with --file"),
        (["--", "sh", "mine.sh"], "which lacks mine.sh. Ship it with --file"),
        (["--each", "-", "--", "cat", "{}"], "which lacks mine.sh. Ship it with --file"),
        (["--", "echo one | wc"], "For a line of shell, run `sh -c 'echo one | wc'`"),
        (["--file", "mine.sh", "--", "sh", "./mine.sh"], None),
        (["--", "false", ".", "/", "", "x" * 300], None),
    ],
)
def test_a_run_that_fails_for_a_usual_mistake_is_told_of_it(node, tmp_path, arguments, advice):
    (tmp_path / "mine.sh").write_text("exit 1")

    told = node.run("run", *arguments, code=1, input="mine.sh\n", cwd=tmp_path).stderr

    assert advice in told if advice else "hint:" not in told


def test_stderr_that_has_been_shown_is_not_pointed_to(node):
    assert "job logs" not in node.run("run", "--", "false", code=1).stderr
    assert "job logs --stderr" in node.run("run", "--completions", 2, "--", "false", code=1).stderr


def test_a_second_node_in_the_first_ones_directory_is_told_to_pick_another(node, invite):
    assert "another --data-dir" in node.run("join", invite.peer, "--code", invite.code).stderr


def test_a_restore_over_a_running_node_is_told_to_use_an_empty_directory(node):
    node.fails("node_running", "snapshot", "restore", "absent", naming=[node.data_dir, "empty directory"])


def test_a_prefix_of_an_id_that_is_too_short_is_told_how_long_to_be(node):
    assert "4 characters" in node.run("node", "inspect", node.id[:3], code=1).stderr
    assert "characters" not in node.run("node", "inspect", "nobody", code=1).stderr


def test_a_full_stdout_is_named_in_words(node):
    with open("/dev/full", "w") as full:
        failed = subprocess.run(node.command("node", "ls"), stdout=full, stderr=subprocess.PIPE, env=node.env)

    assert (failed.returncode, failed.stderr) == (1, b"error: no space left on device\n")


def test_a_directory_with_no_node_says_how_to_make_one(cluster):
    node = cluster.node()

    node.fails("node_not_running", "kv", "get", "key", exit_code=3, naming=["raftctl bootstrap"])
    for command in ("status", "stop", "start", "recover"):
        node.fails("no_node", command, naming=["raftctl bootstrap", "--data-dir"])
    assert not node.data_dir.exists()


@pytest.mark.thorough
def test_a_write_with_no_quorum_changes_nothing(cluster):
    survivor, other = cluster.form(2).nodes
    other.kill()
    eventually(lambda: (status := survivor.status()) and status.leader is None)

    put = survivor.run("kv", "put", "key", "value", "--request-timeout", "2s", code=3)
    run = survivor.run("run", "--request-timeout", "0.5s", "--", "true", code=3)

    assert "quorum" in put.stderr
    assert "quorum" in run.stderr
    cluster.start(other)
    assert survivor.json("kv", "ls") == survivor.json("job", "ls") == []


@pytest.mark.parametrize(
    ("package", "project"), [("statemachine", "python-statemachine"), ("transports", "transports")]
)
def test_a_package_that_takes_our_import_name_is_named(cluster, tmp_path, package, project):
    (tmp_path / package).mkdir()
    (tmp_path / package / "__init__.py").touch()

    done = cluster.node().run("status", code=1, env=cluster.env | {"PYTHONPATH": str(tmp_path)})

    assert f"The project {project} uses the same import name" in done.stderr
    assert str(tmp_path / package) in done.stderr


@pytest.mark.thorough
def test_far_too_many_items_are_refused_within_little_memory(node, tmp_path):
    (items := tmp_path / "items").write_bytes(b"ab\n" * 80_000_000)
    command = ["prlimit", "--as=1500000000", *node.command("run", "--each", items, "--", "true")]

    done = subprocess.run(command, env=node.env, capture_output=True, text=True)
    items.unlink()

    assert (done.returncode, "1,000,000 slots" in done.stderr) == (1, True), done.stderr

"""Joins that fail or are interrupted."""

import os
import shutil
import socket
import termios
from pathlib import Path

import pytest

from tests.system.harness import TIMEOUT, eventually
from tests.system.nodes.helpers import assert_runs_a_task, invite, records
from tests.system.nodes.issuer import certificate_of

FAULT_INJECTION = str(Path(__file__).with_name("fault_injection"))
ENROLLED = "statemachine.node.directory.DataDirectory.finish_setup"


def join_words(node, made, *options):
    return "join", made.peer, "--name", node.name, "--listen", node.listen, *options


def unused_address(node):
    host = node.listen.rpartition(":")[0]
    with socket.create_server((host, 0)) as probe:
        return f"{host}:{probe.getsockname()[1]}"


def manager_ahead_by(cluster, seconds):
    manager = cluster.node()
    manager.env |= {"PYTHONPATH": FAULT_INJECTION, "TEST_CLOCK_AHEAD": str(seconds)}
    manager.bootstrap()
    cluster.nodes.append(manager)
    return manager


@pytest.mark.thorough
def test_a_joiner_whose_clock_is_minutes_behind_joins(cluster):
    manager = manager_ahead_by(cluster, 20 * 60)

    runner, second = cluster.add_runner(), cluster.add()

    assert [node.state for node in records(manager).values()] == ["ready"] * 3
    assert_runs_a_task(second, runner)


@pytest.mark.thorough
def test_a_joiner_whose_clock_is_years_behind_is_told_of_the_clock(cluster):
    manager, joiner = manager_ahead_by(cluster, 3 * 365 * 86400), cluster.node()
    made = invite(manager)

    refusal = joiner.run(*join_words(joiner, made, "--code", made.code), code=1).stderr

    assert "not yet valid by this machine's clock" in refusal
    assert list(records(manager)) == [manager.name]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("role", "place", "wiped"),
    [
        pytest.param("runner", "statemachine.client.rpc.admission.ask", False, id="before enrolling"),
        pytest.param("runner", ENROLLED, False, id="after enrolling"),
        pytest.param("runner", ENROLLED, True, id="a runner, and its directory deleted"),
        pytest.param("manager", ENROLLED, True, id="a manager, and its directory deleted"),
        pytest.param("manager", "statemachine.node.heartbeat.Heartbeat._hold_session", False, id="before registering"),
    ],
)
def test_a_join_that_was_cut_off_works_when_repeated_and_leaves_one_record(pair, manager, role, place, wiped):
    others, joiner, made = list(records(manager)), pair.node(), invite(manager, role)
    joiner.listen = unused_address(joiner)
    words = join_words(joiner, made, "--code", made.code)
    doomed = joiner.env | {"PYTHONPATH": FAULT_INJECTION, "TEST_KILLED_AT": place}
    assert "exited with code -9" in joiner.run(*words, env=doomed, code=1).stderr
    if wiped:
        shutil.rmtree(joiner.data_dir)

    joiner.run(*words)

    found = records(manager)
    assert sorted(found) == sorted([*others, joiner.name])
    assert (found[joiner.name].id, found[joiner.name].state) == (joiner.identify().id, "ready")


@pytest.mark.thorough
@pytest.mark.parametrize("way", ["flag", "variable", "pipe"])
def test_a_code_works_with_spaces_quotes_and_a_crlf(pair, manager, way):
    joiner, made = pair.node(), invite(manager)
    pasted = f' "{made.code[:30]}\r\n  {made.code[30:]}" \r\n'

    joiner.run(
        *join_words(joiner, made, *(("--code", pasted) if way == "flag" else ())),
        env=joiner.env | ({"RAFTCTL_JOIN_CODE": pasted} if way == "variable" else {}),
        input=pasted if way == "pipe" else "",
    )

    assert records(manager)[joiner.name].state == "ready"


def test_a_code_that_is_cut_short_is_called_incomplete(pair, manager):
    joiner, made = pair.node(), invite(manager)

    assert "incomplete" in joiner.run(*join_words(joiner, made, "--code", made.code[:-5]), code=2).stderr
    assert not joiner.data_dir.exists()


@pytest.mark.thorough
def test_a_join_with_an_address_that_cannot_be_reached_fails_and_does_not_use_up_the_code(pair, manager):
    joiner, made = pair.node(), invite(manager)
    words, wrong = join_words(joiner, made, "--code", made.code), unused_address(pair.node())

    refusal = joiner.run(*words, "--advertise", wrong, code=1).stderr

    assert f"cannot reach it at {wrong}" in refusal
    assert "--advertise" in refusal
    assert joiner.name not in records(manager)
    assert joiner.json(*words)["ready"]


@pytest.mark.thorough
def test_a_node_that_restarts_with_an_address_that_cannot_be_reached_is_not_ready(pair, manager):
    node, wrong = pair.add_runner(), unused_address(pair.node())
    node.stop()

    assert "--advertise" in node.run("start", "--advertise", wrong, code=1).stderr

    record = records(manager)[node.name]
    assert record.state == "joining"
    assert f"cannot reach it at {wrong}" in record.reason
    node.stop()
    assert node.start("--advertise", "")["ready"]


@pytest.mark.thorough
def test_host_names_work_as_addresses(cluster):
    manager = cluster.add("--advertise", "localhost", listen="127.0.0.1:0")
    runner = cluster.add_runner("--advertise", "localhost", listen="127.0.0.1:0")

    assert invite(manager).peer.startswith("localhost:")
    for node in (manager, runner):
        assert records(manager)[node.name].address.startswith("localhost:")
    assert "localhost" in certificate_of(manager).hosts
    assert_runs_a_task(manager, runner)


@pytest.mark.thorough
def test_on_a_terminal_the_code_is_asked_for_and_not_shown(pair, manager):
    joiner, made = pair.node(), invite(manager)
    near, far = os.openpty()
    with open(near, "r+b", buffering=0) as terminal, open(far, "rb") as stdin:
        join = joiner.spawn(*join_words(joiner, made), stdin=stdin, start_new_session=True)
        eventually(lambda: not termios.tcgetattr(stdin)[3] & termios.ECHO)
        terminal.write(f"{made.code}\n".encode())

        said = join.communicate(timeout=TIMEOUT)[1]

    assert "Join code" in said
    assert made.code not in said
    assert records(manager)[joiner.name].state == "ready"

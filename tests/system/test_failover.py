"""Killing and moving leaders loses nothing, and repeats nothing."""

import contextlib
import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import statemachine as sm
from tests.system.harness import TIMEOUT, eventually, is_alive


def test_killing_the_leader_mid_job_runs_each_slot_once(cluster, gate):
    cluster.form(3, "--cpu", "2", node_ttl="2m")
    leader, follower = cluster.leader(), cluster.followers()[0]
    run = follower.spawn("run", "--completions", 60, "--cpu", 1, "--", *gate.command("echo $RAFTCTL_SLOT"))
    assert leader.name in {node for _, node, _ in gate.await_runs(6)}

    leader.kill()
    gate.open()
    gate.await_runs(20)
    leader.start()
    output, errors = run.communicate(timeout=TIMEOUT)

    assert run.returncode == 0, errors
    assert output.split() == [str(slot) for slot in range(60)]
    assert sorted(slot for slot, _, _ in gate.runs()) == list(range(60))
    assert {node for _, node, _ in gate.runs()} == {"n1", "n2", "n3"}


@pytest.mark.thorough
def test_former_leaders_start_no_second_task(shared, gate):
    for manager in [*shared.followers(), shared.leader()]:
        assert shared.nodes[0].json("leader", "transfer", manager.name) == {"leader": manager.name}
        assert shared.leader() is manager
    gate.open()

    shared.nodes[0].run("run", "--name", "once", "--", *gate.command())

    assert len(gate.runs()) == 1
    assert [task["slot"] for task in shared.nodes[0].json("task", "ls", "once")] == [0]


@pytest.mark.thorough
def test_acknowledged_writes_survive_killing_every_manager(cluster):
    cluster.form(3)
    acknowledged = {}

    def write_until_cut_off(node):
        with contextlib.suppress(sm.Unavailable, sm.OutcomeUnknown), node.connect(timeout=2) as client:
            for number in itertools.count():
                key = f"{node.name}/{number}"
                acknowledged[key] = client.kv.put(key, key)

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write_until_cut_off, node) for node in cluster.nodes]
        try:
            eventually(lambda: len(acknowledged) > 300)
            assert not any(writer.done() for writer in writers)
        finally:
            for node in cluster.nodes:
                os.kill(node.pid, signal.SIGKILL)
    cluster.start(*cluster.nodes)

    for node in cluster.nodes:
        with node.connect() as client:
            stored = {entry.key: entry.revision for entry in client.kv.list() if entry.value == entry.key.encode()}
        assert acknowledged.items() <= stored.items()
    cluster.nodes[0].await_links()
    assert cluster.nodes[0].json("check")["consistent"]


@pytest.mark.thorough
def test_a_silent_node_is_down_and_its_work_goes_elsewhere(cluster, gate):
    cluster.form(3, node_ttl="3s")
    with cluster.leader().connect() as client:
        client.jobs.submit(sm.Job(name="moved", command=gate.command("echo $RAFTCTL_NODE"), lost_after="4s"))
    [(_, name, first_pid)] = gate.await_runs(1)
    [silent] = [node for node in cluster.nodes if node.name == name]

    silent.kill()
    [_, (_, replacement, _)] = gate.await_runs(2)

    survivor = cluster.leader()
    assert replacement != name
    assert {node["name"]: node["state"] for node in survivor.json("node", "ls")}[name] == "down"

    cluster.start(silent)
    eventually(lambda: not is_alive(first_pid))
    gate.open()
    survivor.run("job", "wait", "moved")

    assert [task["state"] for task in survivor.json("task", "ls", "moved")] == ["lost", "succeeded"]
    assert survivor.run("job", "logs", "moved").stdout == f"{replacement}\n"

"""A second copy of a data directory is refused, and a directory that has only moved is not."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import statemachine as sm
from tests.errors import raises_code
from tests.statemachine.kernel import bank
from tests.system.disks.rigs import Disk, Journal
from tests.system.faults.checks import assert_agreement, get, no_election, put
from tests.system.harness import TIMEOUT, eventually, is_alive
from tests.system.library.rigs import Replicas, new_peers
from tests.system.nodes.helpers import assert_runs_a_task, records, submit, undisturbed_tasks
from tests.system.runner.helpers import started

pytestmark = pytest.mark.thorough


def copy_directory(source, target):
    subprocess.run(["cp", "-a", source, target], check=True)


def clone(cluster, node):
    """A copy of the node's directory. The node is frozen meanwhile, as by a snapshot of its disk."""
    other = cluster.node()
    if was_running := node.is_running:
        node.pause()
    copy_directory(node.data_dir, other.data_dir)
    if was_running:
        node.resume()
    return other


def start(node):
    return node.start("--listen", node.listen)


def refusal(node):
    error = node.run("start", "--listen", node.listen, code=1).stderr
    assert "another copy" in error or "node rm" in error
    assert "raftctl join" in error
    return error


def test_a_copy_of_a_stopped_runner_is_refused_and_no_item_runs_twice(cluster, gate):
    manager, first = cluster.add(), cluster.add_runner()
    first.stop()
    second = clone(cluster, first)
    first.start()
    with manager.connect() as client:
        name = submit(client, gate.command("sleep 0.1"), completions=20, constraints={"node": first.name})
        gate.await_runs()

        assert first.address in refusal(second)

        gate.open()
        assert client.jobs.wait(name, TIMEOUT).completed == 20
    assert sorted(slot for slot, _, _ in gate.runs()) == list(range(20))
    assert "left a gateway" not in first.log()


@pytest.mark.parametrize("role", ["manager", "runner"])
def test_a_copy_taken_while_a_node_ran_never_takes_its_place_or_kills_its_tasks(cluster, gate, role):
    manager = cluster.form(3 if role == "manager" else 1).nodes[0]
    first = cluster.followers()[0] if role == "manager" else cluster.add_runner()
    with undisturbed_tasks(manager, gate, first), no_election(cluster):
        second = clone(cluster, first)
        node_file = (second.data_dir / "node.json").read_bytes()

        assert first.address in refusal(second)
        second.stop("--kill-tasks")
        first.stop()
        refusal(second)
        first.start()

    assert (second.data_dir / "node.json").read_bytes() == node_file


def test_a_stale_copy_that_only_the_cluster_can_refuse_kills_no_task_of_the_stopped_original(cluster, gate):
    manager, first = cluster.add(), cluster.add_runner()
    with undisturbed_tasks(manager, gate, first):
        second = clone(cluster, first)
        first.restart()
        first.stop()

        assert first.address in refusal(second)

        first.start()


def test_of_ten_clones_that_start_at_once_exactly_one_runs(cluster):
    manager, image = cluster.form(3).nodes[0], cluster.add_runner()
    image.stop()
    clones = [clone(cluster, image) for _ in range(10)]

    with ThreadPoolExecutor(10) as pool:
        list(pool.map(lambda node: node.run("start", "--listen", node.listen, code=None), clones))

    def running():
        return [node for node in clones if "another copy" not in (node.data_dir / "instances.json").read_text()]

    eventually(lambda: len(running()) == 1)
    address = running()[0].identify().address
    eventually(lambda: records(manager)[image.name].address == address)
    assert_runs_a_task(manager, image)


def test_a_copy_that_replaces_a_frozen_node_starts_none_of_its_tasks_and_the_node_stops_when_it_wakes(cluster, gate):
    manager, first = cluster.add("--node-ttl", "60s"), cluster.add_runner("--cpu", "4")
    with manager.connect() as client:
        here = {"constraints": {"node": first.name}, "on_lost": "fail"}
        second = clone(cluster, first)
        running = submit(client, gate.command(), **here)
        started(client.jobs, running)
        first.pause()
        assigned = submit(client, gate.command(), **here)
        eventually(lambda: [task.state for task in client.jobs.tasks(assigned)] == ["assigned"])

        start(second)
        for name in (running, assigned):
            client.jobs.wait(name, TIMEOUT)
            assert [task.state for task in client.jobs.tasks(name)] == ["lost"]
        assert len(gate.runs()) == 1
        first.resume()

    eventually(lambda: not first.is_running)
    assert not any(is_alive(pid) for _, _, pid in gate.runs())
    assert second.address in refusal(first)
    assert_runs_a_task(manager, first)


def test_a_copy_leaves_a_shared_disk_leased_until_the_original_has_stopped_writing(cluster, tmp_path):
    manager = cluster.add("--node-ttl", "4s")
    first = cluster.add_runner()
    with manager.connect() as client:
        client.nodes.cordon(manager.name)
        second = clone(cluster, first)
        disk = Disk(cluster, client, tmp_path / "export")
        disk.submit_writer(kind="service")
        (journal := Journal(disk.folder)).await_turn(1)
        first.kill()

        start(second)

        journal.await_turn(2, writes=10)
        assert len(journal.check()) == 2


def test_a_copy_of_a_manager_that_lacks_acknowledged_writes_is_refused_and_the_original_returns(cluster):
    leader, first = cluster.form(3).leader(), cluster.followers()[0]
    second = clone(cluster, first)
    put(first, "key", b"value")
    cluster.followers()[1].stop()
    put(leader, "key", b"acknowledged by the first")
    first.kill()

    assert f"node rm {first.name}" in refusal(second)

    cluster.start()
    assert_agreement(*cluster.nodes)


@pytest.mark.parametrize("role", ["only manager", "manager", "runner"])
@pytest.mark.parametrize("how", [os.rename, copy_directory], ids=["mv", "cp"])
def test_a_directory_that_is_moved_to_another_path_and_address_is_the_same_node(cluster, gate, role, how):
    cluster.form(2 if role == "manager" else 1)
    node = cluster.add_runner() if role == "runner" else cluster.nodes[-1]
    put(cluster.nodes[0], "key", b"value")
    with cluster.nodes[0].connect() as client:
        name = submit(client, gate.command(), constraints={"node": node.name})
        started(client.jobs, name)
    node.stop()
    if how is copy_directory:  # Its supervisors would not follow it, so the task ends first.
        gate.open()
        eventually(lambda: "running" not in node.run("stop").stderr.partition("not running")[2])
    moved, before = cluster.node(), node.id

    how(node.data_dir, moved.data_dir)
    node.data_dir, node.listen = moved.data_dir, moved.listen
    start(node)

    gate.open()
    with cluster.nodes[0].connect(timeout=TIMEOUT) as client:
        assert client.jobs.wait(name, TIMEOUT).state == "succeeded"
    assert (node.id, len(gate.runs()), get(node, "key")) == (before, 1, b"value")
    node.restart()
    eventually(node.is_healthy)


def test_a_copy_of_an_embedded_replica_does_not_open(tmp_path):
    with Replicas(tmp_path) as replicas:
        *_, third = replicas.three()
        third.close()
        copy_directory(tmp_path / "c", tmp_path / "copy")
        replicas.open("c").close()

        with raises_code("duplicate"):
            sm.Replica.open(tmp_path / "copy", bank.app, listen=new_peers(1)[0])

        replicas.open("c").kv.put("key", b"value")

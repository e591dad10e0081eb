"""Runners, and the managers that serve them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.system.faults.checks import assert_agreement
from tests.system.harness import Cluster, eventually
from tests.system.nodes.helpers import assert_runs_a_task, loads, records, undisturbed_tasks

pytestmark = pytest.mark.thorough


def arrive_together(cluster, count):
    runners, first = [cluster.node() for _ in range(count)], cluster.nodes[0]
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda runner: runner.join(first, role="runner"), runners))
    cluster.runners += runners


def served_by(manager):
    return [node.name for node in records(manager).values() if node.gateway == manager.name]


@pytest.fixture(scope="module")
def _fleet(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("fleet")) as made:
        arrive_together(made.form(3), 4)
        yield made


@pytest.fixture
def fleet(_fleet):
    """Four runners on three gateways."""
    _fleet.start()
    eventually(lambda: loads(_fleet.nodes[0]) == [2, 1, 1])
    return _fleet


@pytest.mark.parametrize("count", [2, 3])
def test_runners_that_arrive_together_at_one_gateway_get_one_each(cluster, count):
    arrive_together(cluster.form(count), count)

    assert loads(cluster.nodes[0]) == [1] * count
    with cluster.nodes[0].connect() as client:
        assert [event.message for event in client.events() if "more than its share" in event.message] == []


def test_a_stopping_gateway_has_handed_its_runners_off_when_it_exits(fleet, gate):
    busiest = max(fleet.nodes, key=lambda manager: len(served_by(manager)))
    other = next(manager for manager in fleet.nodes if manager is not busiest)

    with undisturbed_tasks(other, gate, *fleet.runners):
        busiest.stop()

        assert loads(other) == [2, 2]
        for runner in fleet.runners:
            gateway = records(other)[records(other)[runner.name].gateway]
            assert gateway.name != busiest.name
            eventually(lambda r=runner, g=gateway: r.check("gateway").detail == f"linked to {g.address}")


def test_a_rolling_restart_of_all_managers_ends_even_and_restarts_no_task(fleet, gate):
    first, pids = fleet.nodes[0], [runner.pid for runner in fleet.runners]

    with undisturbed_tasks(first, gate, *fleet.runners):
        for manager in fleet.nodes:
            manager.restart()
            eventually(manager.is_healthy)

        eventually(lambda: loads(first) == [2, 1, 1])

    assert [eventually(runner.status).node.pid for runner in fleet.runners] == pids
    assert_agreement(*fleet.nodes)


def test_the_runners_of_a_gateway_that_is_killed_go_on_at_the_others(fleet, gate):
    victim, other = fleet.leader(), fleet.followers()[0]

    with undisturbed_tasks(other, gate, *fleet.runners):
        victim.kill()

        eventually(lambda: victim.name not in {node.gateway for node in records(other).values()})
        for runner in fleet.runners:
            eventually(runner.is_healthy)


def test_runners_come_back_to_a_recovered_survivor(cluster):
    lost, survivor = cluster.form(2).nodes
    arrive_together(cluster, 2)
    lost.kill()
    survivor.stop()

    survivor.run("recover")
    survivor.start()

    for runner in cluster.runners:
        assert_runs_a_task(survivor, runner)
        assert eventually(runner.status).node.pid == runner.pid
    assert loads(survivor) == [2]


def test_following_events_on_a_runner_outlasts_a_frozen_gateway(fleet, tmp_path):
    runner, output = fleet.runners[0], tmp_path / "events"
    gateway = next(manager for manager in fleet.nodes if runner.name in served_by(manager))
    others = [manager for manager in fleet.nodes if manager is not gateway]
    with output.open("w") as file, runner.spawn("events", "--follow", stdout=file) as following:
        try:
            eventually(output.read_text)
            gateway.pause()

            fleet.leader(others).run("node", "label", runner.name, "while=frozen")

            eventually(lambda: "was relabelled: while" in output.read_text())
        finally:
            gateway.resume()
            following.kill()


def test_a_read_on_a_runner_says_that_there_is_no_quorum(cluster):
    runner = cluster.form(2).add_runner()
    cluster.followers()[0].stop()

    assert "no quorum" in runner.run("--request-timeout", "3s", "node", "ls", code=3).stderr

"""Fixtures and words for tests on the simulated cluster. Its invariants are checked throughout each of them."""

import contextlib
from collections import Counter

import pytest

from statemachine.model import events
from statemachine.model.cluster import gateways, nodes
from statemachine.testing.simulator.cluster import SimulatedCluster
from statemachine.testing.simulator.invariants import Invariants
from statemachine.testing.simulator.workloads import kv as workload


@pytest.fixture
def form():
    with contextlib.ExitStack() as stack:

        def make(managers=3, *, apps=(), settings=None, checked=True):
            cluster = stack.enter_context(SimulatedCluster(apps=[workload.app, *apps], settings=settings))
            if checked:
                Invariants(cluster)
            return cluster.form(managers)

        yield make


@pytest.fixture
def attended():
    """Makes clusters whose nodes keep their sessions, and returns each once its runners are served."""
    with contextlib.ExitStack() as stack:

        def make(managers=3, runners=0, seed=0):
            cluster = stack.enter_context(SimulatedCluster(seed, with_agents=True))
            Invariants(cluster)
            cluster.form(managers)
            for _ in range(runners):
                cluster.complete(cluster.join(cluster.leader(), role=nodes.RUNNER))
            await_calm(cluster)
            return cluster

        yield make


@pytest.fixture
def cluster(form):
    return form()


def followers(cluster):
    return [node for node in cluster.nodes.values() if node.is_up and node is not cluster.leader()]


def isolate(cluster, node):
    cluster.network.cut([node.name], list(cluster.nodes))


def await_another_leader(cluster, former):
    cluster.await_(lambda: cluster.leader() not in (None, former))
    return cluster.leader()


def transfer(cluster, node):
    assert cluster.complete(cluster.client(node).transfer_leadership(node.name)) == node.name


def leaders_view(cluster):
    cluster.await_(cluster.leader)
    return cluster.leader().member.store.view


def record(cluster, node):
    return cluster.leader().member.store.view.get(nodes.nodes, node.name)


def runners(cluster):
    return [node for node in cluster.nodes.values() if node.role == nodes.RUNNER]


def gateway_of(runner):
    """The manager to which it really has a link."""
    link = runner.gateway_link and runner.gateway_link.gateway
    return link and runner.env.nodes[link.manager]


def spread(cluster):
    """How many runners are linked to each manager that is up, the most first."""
    links = Counter(map(gateway_of, runners(cluster)))
    return sorted((links[manager] for manager in cluster.managers() if manager.is_up), reverse=True)


def await_calm(cluster):
    """Until each node that is up is READY in its role, and each runner is where an even ring has seated it."""

    def is_in_place(view, node):
        stored, seat, gateway = record(cluster, node), view.get(gateways.assignments, node.name), gateway_of(node)
        if stored is None or (stored.state, stored.role) != (nodes.NodeState.READY, node.role):
            return False
        if node.role == nodes.MANAGER:
            return (
                node.member and node.member.version_gate.declared.is_set() and node.name in gateways.open_gateways(view)
            )
        return seat and gateway and seat.gateway == gateway.name

    def is_calm():
        view = cluster.leader() and cluster.leader().member.store.view
        running = [node for node in cluster.nodes.values() if node.is_up]
        return view and all(is_in_place(view, node) for node in running) and not gateways.is_uneven(view)

    cluster.await_(is_calm)


def stop(cluster, *stopping):
    for node in stopping:
        node.stop()
    cluster.await_(lambda: not any(node.is_up for node in stopping))


def history(cluster, containing):
    lines = (f"{each.subject} {each.message}" for _, each in leaders_view(cluster).find(events.in_order))
    return [line for line in lines if containing in line]

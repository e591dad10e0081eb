"""Helpers that the system tests of nodes share."""

import contextlib
import secrets
from collections import Counter

import statemachine as sm
from tests.system.harness import eventually, is_alive


def records(manager):
    """Each node's record, by name."""
    with manager.connect() as client:
        return {node.name: node for node in client.nodes.list()}


def loads(manager):
    """How many runners each gateway serves, the most first."""
    counts = Counter(node.gateway for node in records(manager).values() if node.role == "runner")
    return sorted(counts.values(), reverse=True) if None not in counts else None


def invite(manager, role="runner"):
    with manager.connect() as client:
        return client.nodes.invite(role=role)


def submit(client, command, **options):
    """Returns the job's name."""
    return client.jobs.submit(sm.Job(name=f"job-{secrets.token_hex(4)}", command=command, **options)).name


def assert_runs_a_task(manager, node):
    done = manager.run("run", "--node", node.name, "--", "sh", "-c", "echo $RAFTCTL_NODE")
    assert done.stdout == f"{node.name}\n"


@contextlib.contextmanager
def undisturbed_tasks(manager, gate, *nodes):
    """A task runs on each node throughout the block, and then succeeds at its first attempt."""
    with manager.connect() as client:
        names = [submit(client, gate.command(), constraints={"node": node.name}) for node in nodes]
        eventually(lambda: all(task.state == "running" for name in names for task in client.jobs.tasks(name)))
    runs = gate.await_runs(len(nodes))
    yield
    assert all(is_alive(pid) for _, _, pid in runs)
    gate.open()
    with manager.connect() as client:
        for name in names:
            assert client.jobs.wait(name).state == "succeeded"
            assert [task.attempt for task in client.jobs.tasks(name)] == [1]
    assert gate.runs() == runs

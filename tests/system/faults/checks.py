"""Assertions about the state of a cluster during and after a fault."""

import contextlib


def assert_agreement(*managers):
    """Assert that the given nodes are all of the managers, and that `raftctl check` finds their states equal."""
    managers[0].await_links()
    report = managers[0].json("check")
    assert report["consistent"], report
    assert set(report["digests"]) == {manager.name for manager in managers}, report


def assert_nothing_lost(node, acknowledged):
    with node.connect() as client:
        lost = acknowledged - set(client.kv.list("written/"))
    assert acknowledged, "no write was acknowledged"
    assert not lost, f"{len(lost)} of {len(acknowledged)} acknowledged writes are lost, such as {lost.pop()}"


@contextlib.contextmanager
def no_election(cluster):
    """Yield the leader, and assert that it still leads every manager in the same term when the block ends."""
    leader = cluster.leader()
    term = leader.status().term
    yield leader
    views = {(status.leader, status.term) for status in (node.status() for node in cluster.nodes)}
    assert views == {(leader.name, term)}, f"{leader.name} led in term {term}, and now the managers see {views}"


def put(node, key, value):
    with node.connect() as client:
        return client.kv.put(key, value)


def get(node, key, **options):
    with node.connect() as client:
        entry = client.kv.get(key, **options)
    return entry and entry.value

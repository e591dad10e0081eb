"""A watch of an app's table misses no change, and resumes from a revision on any replica."""

from itertools import islice

import pytest

import statemachine as sm
from statemachine.model.cluster import nodes
from statemachine.testing import determinism
from tests.errors import raises_code
from tests.statemachine.testing import test_migrations as box

pytestmark = pytest.mark.filterwarnings("ignore:.*set order was not checked")


class Note(sm.Record):
    text: str


app = sm.App("notes")
notes, others = app.table("notes", Note), app.table("others", Note, key=int)
passwords = app.table("passwords", Note, sensitive=True)


@app.command
def write(tx: sm.Transaction, keys: list[str], text: str | None) -> None:
    for key in keys:
        tx.delete(notes, key) if text is None else tx.put(notes, key, Note(text))
    if text == "refused":
        raise sm.Rejected(text)


@app.command
def write_other(tx: sm.Transaction, size: int) -> None:
    tx.put(others, 1, Note("x" * size))


@app.command
def set_password(tx: sm.Transaction, text: str) -> None:
    tx.put(passwords, "root", Note(text))


def take(changes, count):
    return [(change.key, change.record and change.record.text) for change in islice(changes, count)]


def revision_now(replica, table=notes):
    """The revision of a table that has one row."""
    return next(replica.watch(table)).revision


@pytest.fixture
def cluster(monkeypatch, local_cluster):
    monkeypatch.setattr(determinism, "HASH_SEEDS", ())  # Each takes a process, and these commands use no set.
    cluster = local_cluster(app)
    cluster.leader.call(write, ["a"], "first")
    return cluster


def test_only_the_last_of_the_first_rows_has_a_revision(cluster):
    keys = [f"b{number:04}" for number in range(1023)]
    cluster.leader.call(write, keys, "second")
    changes = cluster.followers[0].watch(notes)
    first = next(changes)
    cluster.leader.call(write, [keys[-1]], "later")

    *listed, last, change = first, *islice(changes, 1024)

    assert [each.key for each in [*listed, last]] == ["a", *keys]
    assert {each.revision for each in listed} == {None}
    assert (last.record, change.record) == (Note("second"), Note("later"))
    assert change.revision > last.revision


def test_a_watch_resumes_on_another_replica_from_within_a_transaction(cluster):
    one, another = cluster.followers
    changes = one.watch(notes, after_revision=revision_now(one))
    with pytest.raises(sm.Rejected):
        one.call(write, ["x"], "refused")
    one.call(write, ["b", "c", "b"], "second")
    one.call(write, ["a"], None)

    resumed = another.watch(notes, after_revision=next(changes).revision)

    assert take(resumed, 3) == [("c", "second"), ("b", "second"), ("a", None)]


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_a_watch_goes_on_when_its_replica_restarts(cluster, from_snapshot):
    replica = cluster.followers[0]
    changes = replica.watch(notes)
    revision = next(changes).revision
    replica.call(write, ["b"], "second")
    if from_snapshot:
        replica.compact()

    cluster.restart(replica)
    replica.call(write, ["c"], "third")

    assert take(changes, 2) == take(replica.watch(notes, after_revision=revision), 2)
    assert take(replica.watch(notes, after_revision=revision), 2) == [("b", "second"), ("c", "third")]


def test_a_watch_goes_on_when_its_replica_is_sent_a_snapshot(cluster):
    replica, leader = cluster.followers[0], cluster.leader
    changes = replica.watch(notes)
    next(changes)
    member = replica._inner._owner.member()
    state = member.store.state

    cluster.partition(replica)
    cluster.advance(30)
    leader.call(write, ["b"], "second")
    node = cluster._nodes[leader]
    node.loop.run_work(lambda: node.member.engine.compact_through(node.member.store.index), 60)
    cluster.heal()

    assert take(changes, 1) == [("b", "second")]
    assert member.store.state is not state


def test_a_busy_table_loses_its_history_and_a_quiet_one_does_not(cluster):
    node = cluster.leader
    node.config.set("history", "1MiB")
    node.call(write_other, 1)
    slow = node.watch(others)
    quiet, busy = revision_now(node), next(slow).revision
    node.call(write, ["b"], "second")

    for _ in range(6):
        node.call(write_other, 400_000)

    assert take(node.watch(notes, after_revision=quiet), 1) == [("b", "second")]
    for changes in (slow, node.watch(others, after_revision=busy)):
        with pytest.raises(sm.FellBehind):
            next(changes)


def test_a_sensitive_tables_history_is_not_saved(cluster):
    node = cluster.leader
    node.call(set_password, "the replaced one")
    revision = revision_now(node, passwords)
    node.call(set_password, "the new one")
    node.compact()

    assert not any(b"the replaced one" in saved for saved in cluster._nodes[node].disk.snapshots.values())
    cluster.restart(node)
    with pytest.raises(sm.FellBehind):
        next(node.watch(passwords, after_revision=revision))


def test_a_watch_is_never_given_rows_of_another_version(local_cluster):
    old, new = box.release(box.First), box.second()
    cluster = local_cluster(old.app)
    replica = cluster.followers[0]
    replica.call(old.reserve, ["a1"], "ada")
    revision = revision_now(replica, old.seats)
    replica.call(old.reserve, ["a2"], "ada")
    replica.compact()

    cluster.restart(replica, new.app)

    with raises_code("schema_mismatch", "box.seats"):
        next(replica.watch(old.seats))
    with pytest.raises(sm.FellBehind):
        next(replica.watch(new.seats, after_revision=revision))


@pytest.mark.parametrize(
    ("table", "revision", "code"),
    [
        ("notes", None, "invalid"),
        (nodes.nodes, None, "invalid"),
        (notes, "7", "invalid"),
        (notes, 2**60, "future_revision"),
    ],
)
def test_a_bad_table_or_revision_is_refused(cluster, table, revision, code):
    with raises_code(code):
        next(cluster.leader.watch(table, after_revision=revision))

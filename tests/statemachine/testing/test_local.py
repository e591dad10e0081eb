"""`LocalCluster`, on which users test their apps."""

import gc
import time

import pytest

import statemachine as sm
from statemachine.testing import LocalCluster, NotDeterministic
from statemachine.testing.determinism import guarded
from tests.errors import raises_code
from tests.statemachine.kernel.bench import Bench
from tests.statemachine.testing import apps
from tests.statemachine.testing.apps import Note, notes

WORDS = ["alpha", "bravo", "charlie", "delta", "echo", "foxtrot"]


def test_it_can_be_partitioned_crashed_and_advanced(local_cluster):
    cluster = local_cluster()
    first = cluster.leader
    first.kv.put("k", "1")

    cluster.partition(first)
    cluster.leader.kv.put("k", "2")
    assert cluster.leader is not first
    assert first.kv.get("k", stale=True).value == b"1"
    with pytest.raises(sm.Unavailable):
        first.kv.get("k")

    cluster.heal()
    cluster.crash(first)
    with raises_code("node_not_running"), first.read(stale=True):
        pass
    cluster.restart(first)
    assert first.kv.get("k").value == b"2"


def test_a_lock_is_lost_when_its_replica_is_cut_off_and_time_is_advanced(local_cluster):
    cluster = local_cluster()
    holder = cluster.followers[0]

    with pytest.raises(sm.LockLost), holder.lock("it", ttl=10) as held:
        cluster.advance(60)
        assert not held.lost.is_set()
        cluster.partition(holder)
        cluster.advance(10)
        assert held.lost.is_set()


def test_a_view_and_a_watch_of_a_table_work_on_it(local_cluster):
    node = local_cluster(apps.app).followers[0]
    node.call(apps.write, "a", "1")
    changes = node.watch(notes)

    with node.read() as view:
        assert next(changes) == sm.RowChange("a", Note("1"))
        node.call(apps.write, "b", "2")
        assert next(changes) == sm.RowChange("b", Note("2"))
        assert list(view.items(notes)) == [("a", Note("1"))]
    with raises_code("view_closed"):
        view.get(notes, "a")


def test_a_blocking_hook_runs_on_the_leader_and_may_call_commands():
    app = sm.App("hooked")
    terms = app.table("terms", Note, key=int)

    @app.command
    def count(tx: sm.Transaction) -> None:
        tx.put(terms, tx.next_token(), Note("led"))

    @app.while_leader
    def announce(leader):
        leader.call(count)
        yield

    def counted():
        with cluster.leader.read() as view:
            return len(list(view.items(terms)))

    with pytest.warns(UserWarning, match="set order was not checked"), LocalCluster(app) as cluster:
        cluster.crash(cluster.leader)
        for _ in range(10_000):
            if counted() == 2:
                break
        assert counted() == 2


@pytest.mark.parametrize("source", ["time", "today", "now", "random", "strftime", "unseeded", "uuid"])
def test_a_command_that_reads_the_clock_or_randomness_is_caught_where_it_does(source):
    where = r"write_from@1 reads (the clock|randomness).*\.py:\d+"
    with pytest.raises(NotDeterministic, match=where), LocalCluster(apps.app, size=1) as cluster:
        cluster.leader.call(apps.write_from, source)


@pytest.mark.parametrize("bystander", ["callback", "finalizer"])
def test_a_command_is_not_blamed_for_what_the_garbage_collector_runs(bystander):
    class Litter:
        def __del__(self):
            read_the_clock()

    def read_the_clock(*_):
        readings.append(time.monotonic())

    app, blames, readings = sm.App("littered"), [], []

    @app.command
    def make_a_collection_due(tx: sm.Transaction) -> int:
        if bystander == "finalizer":
            litter = Litter()
            litter.cycle = litter
            del litter
        return len([[] for _ in range(10 * gc.get_threshold()[0])])

    callbacks = gc.callbacks.copy()
    if bystander == "callback":
        gc.callbacks.append(read_the_clock)
    try:
        Bench(guarded(app, blames.append)).call(make_a_collection_due)
        gc.collect(0)
    finally:
        gc.callbacks[:] = callbacks

    assert readings
    assert blames == []
    assert gc.isenabled()


def test_a_command_that_depends_on_set_order_is_caught():
    with pytest.raises(NotDeterministic, match="write_in_set_order"), LocalCluster(apps.app, size=1) as cluster:
        cluster.leader.call(apps.write_soundly, WORDS, 7)
        cluster.leader.call(apps.write_in_set_order, WORDS)


def test_a_command_cannot_change_a_stored_record_in_place(local_cluster):
    node = local_cluster(apps.app).leader
    node.call(apps.write, "k", "as it was")

    with pytest.raises(sm.CommandFailed, match="immutable"):
        node.call(apps.change_in_place, "k")

    with node.read() as view:
        assert view.get(notes, "k") == Note("as it was")

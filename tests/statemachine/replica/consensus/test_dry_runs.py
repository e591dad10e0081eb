"""A real replica refuses a command that is not deterministic, before the command is in its log."""

import asyncio
import itertools
import signal
import sys
import time
from collections import Counter

import prometheus_client
import pytest

import statemachine as sm
from statemachine.kernel.batch import Call
from statemachine.model import builtin
from statemachine.replica.consensus import dry_runs
from statemachine.replica.consensus.fsm import Store
from statemachine.runtime.concurrency import running
from statemachine.testing import in_memory
from tests.errors import raises_code
from tests.statemachine.testing import apps


def storing(read):
    app = sm.App("app")
    notes = app.table("notes", apps.Note)

    @app.command(name="store")
    def store(tx: sm.Transaction) -> None:
        tx.put(notes, "k", apps.Note(str(read())))

    return app, store


def checker(app, command):
    runs, call = dry_runs.DryRuns(Store(builtin.combined_with([app]))), Call(command.name, command.pack())
    return lambda: runs.check(call, 0.0, None)


def test_a_command_that_reads_the_clock_or_randomness_is_refused_and_its_replica_reopens(tmp_path):
    with sm.Replica.bootstrap(tmp_path, apps.app, listen="127.0.0.1:0") as replica:
        for source in ("time", "today", "now", "random", "unseeded", "uuid"):
            with raises_code("not_deterministic", "notes.write_from@1", "line"):
                replica.call(apps.write_from, source)
        replica.call(apps.write_soundly, ["a"], 7)

    with sm.Replica.open(tmp_path, apps.app) as replica, replica.read() as view:
        assert view.get(apps.notes, "k").text.endswith("['a']")


@pytest.mark.parametrize("read", [itertools.count().__next__, time.perf_counter_ns])
def test_a_command_that_does_something_else_each_time_is_refused(read):
    app, store = storing(read)

    with in_memory(app) as cluster:
        before = cluster.kv.put("k", b"")
        with raises_code("not_deterministic", "app.store@1"):
            cluster.call(store)
        assert cluster.kv.put("k", b"") == before + 1


def test_a_command_may_be_timed_and_counted_for_metrics():
    counter, labels = prometheus_client.Counter("calls", "", ["call"], registry=None), itertools.count()

    def measured():
        time.perf_counter()
        counter.labels(next(labels)).inc()  # This reads the wall clock.
        return time.strftime("%Y", time.gmtime(0))

    app, store = storing(measured)
    with in_memory(app) as cluster:
        assert cluster.call(store) is None


async def test_a_busy_leader_checks_a_sample_of_the_calls_and_every_call_of_a_refused_command(monkeypatch):
    now, runs, is_broken = 0.0, 0, False

    def takes_a_millisecond():
        nonlocal now, runs
        now, runs = now + 0.001, runs + 1
        return is_broken and runs

    monkeypatch.setattr(dry_runs, "exact_clock", lambda: lambda: now)
    check = checker(*storing(takes_a_millisecond))
    for _ in range(10_000):
        now += 0.001
        check()
    assert 0.04 * now < runs / 1000 < 0.06 * now

    now, is_broken = now + 1, True
    for _ in range(100):
        with raises_code("not_deterministic"):
            check()


async def test_a_signal_handler_that_exits_during_a_dry_run_still_exits():
    signals = [signal.SIGUSR1]
    check = checker(*storing(lambda: signals and signal.raise_signal(signals.pop())))
    before = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
    try:
        with pytest.raises(SystemExit):
            check()
    finally:
        signal.signal(signal.SIGUSR1, before)


async def test_the_dry_runs_of_a_batch_do_not_hold_up_the_event_loop(tmp_path):
    turn, runs, is_broken = 0, Counter(), True

    def slow():
        runs[turn] += 1
        time.sleep(0.002)
        return is_broken and runs.total()

    async def count_turns():
        nonlocal turn
        while True:
            turn += 1
            await asyncio.sleep(0)

    app, store = storing(slow)
    async with sm.AsyncReplica.bootstrap(tmp_path, app, listen="127.0.0.1:0") as replica:
        with raises_code("not_deterministic"):
            await replica.call(store)
        is_broken = False
        async with running(count_turns()):
            await asyncio.gather(*(replica.call(store) for _ in range(20)))

    assert max(runs.values()) <= 20  # That many are applied together.


async def test_a_short_batch_does_not_overtake_one_that_is_in_its_dry_runs(tmp_path):
    app = sm.App("order")

    @app.command
    def take_turn(tx: sm.Transaction) -> int:
        return tx.next_token()

    async with sm.AsyncReplica.bootstrap(tmp_path, app, listen="127.0.0.1:0") as replica:
        turns = await asyncio.gather(*(replica.call(take_turn) for _ in range(600)))

    assert turns == sorted(turns)

"""What the test kit shows a developer: tracebacks, what a command may read, async tests and a cluster in memory."""

import asyncio
import dataclasses
import datetime
import logging
import os
import threading
import traceback
import warnings
from collections.abc import Generator

import pytest
from loguru import logger

import statemachine as sm
from statemachine import testing
from statemachine.testing import LocalCluster, NotDeterministic

pytest_plugins = ["pytester"]


class Count(sm.Record):
    value: int = 0


class Renamed(sm.Record):
    total: int = 0


@dataclasses.dataclass
class Stamped:
    day: str = ""

    def __post_init__(self):
        self.day = str(datetime.date.today())


def counter(record=Count, **options):
    app = sm.App("counter")
    table = app.table("counts", record, **options)

    @app.command
    def add(tx: sm.Transaction) -> int:
        (value,) = vars(tx.get(table, "") or record()).values()
        tx.put(table, "", record(value + 1))
        return value + 1

    return app, table, add


@pytest.fixture(autouse=True)
def without_replay(monkeypatch):
    """These apps cannot be imported by another process, as the check of set order would need."""
    monkeypatch.setattr(testing.determinism, "check_set_order", lambda *_: None)


def running(action):
    app = sm.App("app")

    @app.command
    def run(tx: sm.Transaction) -> None:
        action()

    return app, run


@pytest.mark.parametrize("kit", ["LocalCluster", "in_memory"])
def test_a_failed_command_or_query_shows_its_file_and_line(kit):
    def look_up():
        return {}["absent"]

    app, run = running(look_up)

    @app.query
    def short(view: sm.View) -> None:
        look_up()

    @app.long_query
    def long(view: sm.View) -> Generator[None, None, None]:
        yield
        look_up()

    with getattr(testing, kit)(app) as opened:
        replica = opened.followers[0] if kit == "LocalCluster" else opened
        for send, procedure in ((replica.call, run), (replica.query, short), (replica.query, long)):
            with pytest.raises(sm.CommandFailed) as failed:
                send(procedure)
            shown = "".join(traceback.format_exception(failed.value))
            assert f'"{__file__}", line {look_up.__code__.co_firstlineno + 1}, in look_up' in shown


@pytest.mark.filterwarnings("ignore:careful")
@pytest.mark.parametrize("log", [logging.getLogger("app").warning, logger.warning, warnings.warn])
def test_a_command_may_log_a_warning(log):
    app, run = running(lambda: log("careful"))

    with LocalCluster(app, size=1) as local:
        assert local.leader.call(run) is None


@pytest.mark.parametrize(
    "read", [lambda: os.environ.get("A"), lambda: os.getenv("A"), lambda: "A" in os.environ, lambda: dict(os.environ)]
)
def test_a_command_that_reads_the_environment_is_caught_where_it_does(read):
    app, run = running(read)

    with pytest.raises(NotDeterministic, match=f"environment.*{__file__}"), LocalCluster(app, size=1) as local:
        local.leader.call(run)


def test_an_argument_that_reads_the_clock_as_it_is_decoded_is_caught():
    app = sm.App("app")

    @app.command
    def take(tx: sm.Transaction, stamped: Stamped) -> None: ...

    with pytest.raises(NotDeterministic, match="clock"), LocalCluster(app, size=1) as local:
        local.leader.call(take, Stamped())


ASYNC_TESTS = """
import asyncio, anyio, pytest
from statemachine.testing import AsyncLocalCluster
pytest_plugins = ["statemachine.testing.fixtures"]

@pytest.fixture
def anyio_backend():
    return "asyncio"

@pytest.mark.{plugin}
async def test_it(local_cluster):
    loop, local = asyncio.get_running_loop(), local_cluster()
    with local.leader.lock("a"):
        local.leader.kv.put("k", b"v")
    await anyio.sleep(0)
    assert asyncio.get_running_loop() is loop
    assert local.followers[0].kv.get("k").value == b"v"
    async with AsyncLocalCluster() as other, anyio.create_task_group() as group:
        group.start_soon(other.leader.kv.put, "k", b"w")
        assert (await anext(other.followers[0].kv.watch("k"))).value == b"w"
"""


@pytest.mark.thorough
@pytest.mark.parametrize("plugin", ["asyncio", "anyio"])
def test_the_fixture_works_in_an_async_test(pytester, plugin):
    pytester.makepyfile(ASYNC_TESTS.format(plugin=plugin))
    options = "-o", "asyncio_default_fixture_loop_scope=function", "-p", "no:faker", "-p", "no:schemathesis"

    pytester.runpytest_subprocess(*options).assert_outcomes(passed=1, warnings=0)


def test_async_calls_are_concurrent_and_go_on_through_faults():
    app, table, add = counter()

    async def main():
        async with testing.AsyncLocalCluster(app) as local:
            first = local.leader
            assert isinstance(first, sm.AsyncReplica)
            assert sorted(await asyncio.gather(*(each.call(add) for each in local.replicas))) == [1, 2, 3]
            local.partition(first)
            assert await local.leader.call(add) == 4
            with pytest.raises((sm.Unavailable, sm.OutcomeUnknown)):
                await first.options(timeout=1).call(add)
            await local.crash(first)
            local.heal()
            await local.restart(first)
            async with first.read() as view:
                assert view.get(table, "") == Count(4)
            changes = first.watch(table)
            assert (await anext(changes)).record == Count(4)
            await changes.aclose()

    asyncio.run(main())


def test_async_locks_exclude_tasks_and_a_cancelled_waiter_leaves_the_queue():
    async def main():
        async with testing.AsyncLocalCluster() as local:
            replica, inside = local.leader, []
            lock = replica.lock("a")

            @lock
            async def work(name):
                inside.append(name)
                await local.advance(0.1)
                inside.append(name)

            await asyncio.gather(work(1), work(2))
            assert inside in ([1, 1, 2, 2], [2, 2, 1, 1])
            held = await lock.acquire()
            waiter = asyncio.create_task(work(3))
            await local.advance(0.1)
            waiter.cancel()
            await asyncio.wait([waiter])
            await replica.kv.put("k", b"v", if_held=held)
            await lock.release(held)
            assert await replica.locks.list() == []
            with pytest.raises(sm.LockLost):
                async with replica.lock("b", ttl=2) as held:
                    local.partition(replica)
                    await held.lost.wait()

    asyncio.run(main())


def test_a_watch_that_is_left_waiting_does_not_make_time_race_ahead():
    async def main():
        async with testing.AsyncLocalCluster(size=1) as local:
            await local.leader.kv.put("k", b"v", ttl=60)
            waiting = asyncio.ensure_future(anext(local.leader.kv.watch("other")))
            for _ in range(10_000):
                await asyncio.sleep(0)
            assert await local.leader.kv.get("k")
            await local.leader.kv.put("other", b"v")
            assert (await waiting).key == "other"
            await local.advance(62)
            assert await local.leader.kv.get("k") is None

    asyncio.run(main())


def test_an_async_cluster_is_upgraded_one_replica_at_a_time():
    old, _, add = counter()
    new, table, _ = counter(Renamed, version=2, upgrade={1: lambda row: {"total": row["value"]}})

    async def main():
        async with testing.AsyncLocalCluster(old) as local:
            await local.leader.call(add)
            await local.upgrade(new, lambda replica: replica.call(add))
            async with local.leader.read() as view:
                assert view.get(table, "") == Renamed(4)

    asyncio.run(main())


def test_a_cluster_in_memory_has_keys_locks_and_an_app_in_real_time(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (app, _, add), threads = counter(), set(threading.enumerate())

    with testing.in_memory(app) as cluster, testing.in_memory() as other:
        assert cluster.call(add) == 1
        with cluster.lock("a"), pytest.raises(sm.Timeout), cluster.lock("a", timeout=0.05):
            pass
        cluster.kv.put("k", b"v", ttl=1)
        assert other.kv.get("k") is None
        with cluster.kv.watch("k") as changes:
            assert [changes.next(timeout=30).value for _ in range(2)] == [b"v", None]

    assert (list(tmp_path.iterdir()), set(threading.enumerate()) - threads) == ([], set())
    with pytest.raises(sm.Error):
        cluster.kv.get("k")


def test_a_cluster_in_memory_runs_on_the_callers_event_loop():
    async def main():
        async with testing.in_memory_async() as cluster, cluster.lock("a") as held:
            await cluster.kv.put("k", b"v", if_held=held)
            assert (await cluster.kv.get("k")).value == b"v"
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())

"""Sessions, locks and elections, on the simulated cluster."""

import asyncio
import contextlib
import threading

import pytest

import statemachine as sm
from statemachine.kernel.batch import Call, Proposal
from statemachine.kernel.transaction import SECOND
from statemachine.model import builtin
from statemachine.model.cluster import heartbeats, record as settings, users
from statemachine.model.kv import locks, sessions
from statemachine.protocol.requests import store as store_requests
from statemachine.replica.api import authorization
from tests.statemachine.simulated import followers, isolate, transfer
from transports.link import Identity

TTL = 10


class Holder:
    """A client that takes the lock, and keeps it until it is told to leave."""

    def __init__(self, cluster, gateway=None, **options):
        self.client, self.held, self._leave = cluster.client(gateway), None, asyncio.Event()
        self.task = cluster.clients.create_task(self._hold({"ttl": TTL, **options}))
        cluster.world.run(0.1)

    async def _hold(self, options):
        async with self.client.lock("it", **options) as self.held:
            await self._leave.wait()

    def leave(self):
        self._leave.set()


def contenders(cluster):
    return list(cluster.leader().member.store.view.items(locks.contenders))


def test_waiters_are_served_in_turn_with_growing_tokens(cluster):
    holders = [Holder(cluster) for _ in range(4)]

    for turn, holder in enumerate(holders):
        cluster.await_(lambda holder=holder: holder.held)
        assert [other.held is not None for other in holders] == [n <= turn for n in range(4)]
        holder.leave()

    tokens = [holder.held.token for holder in holders]
    assert tokens == sorted(set(tokens))


def test_a_lock_renews_itself_through_elections(cluster):
    holder, waiter = Holder(cluster), Holder(cluster)

    for _ in range(4):
        cluster.world.run(TTL)
        transfer(cluster, followers(cluster)[0])

    assert not holder.held.lost.is_set() and waiter.held is None


@pytest.mark.parametrize("timeout", [0, 2])
def test_a_wait_that_times_out_leaves_no_waiter(cluster, timeout):
    Holder(cluster)

    late = Holder(cluster, timeout=timeout)
    cluster.world.run(timeout)

    assert isinstance(late.task.exception(), sm.Timeout)
    assert len(contenders(cluster)) == 1


@pytest.mark.parametrize("after", [0.0001, 0.004, 0.008, 0.012, 0.016, 1])
def test_a_cancelled_contender_leaves_nothing_behind_whenever_it_is_cancelled(cluster, after):
    async def hold():
        async with cluster.client().lock("it"):
            await asyncio.Event().wait()

    task = cluster.clients.create_task(hold())
    cluster.world.run(after)
    task.cancel()
    cluster.world.run(0.5)

    assert task.cancelled() and contenders(cluster) == []


def test_a_holder_that_is_cut_off_has_lost_before_the_next_is_granted(cluster):
    gateway = followers(cluster)[0]
    holder, waiter = Holder(cluster, gateway), Holder(cluster, cluster.leader())
    isolate(cluster, gateway)

    cluster.await_(holder.held.lost.is_set)
    assert waiter.held is None
    cluster.await_(lambda: waiter.held)

    cluster.network.heal()
    with pytest.raises(sm.LockLost):
        cluster.complete(holder.client.kv.put("k", "late", if_held=holder.held))
    cluster.complete(waiter.client.kv.put("k", "in time", if_held=waiter.held))
    holder.leave()
    cluster.await_(holder.task.done)
    assert isinstance(holder.task.exception(), sm.LockLost)


def test_a_leader_that_freezes_for_longer_than_a_ttl_expires_nothing(cluster):
    frozen, gateway = cluster.leader(), followers(cluster)[0]
    holder, waiter = Holder(cluster, gateway), Holder(cluster, gateway)

    frozen.loop.paused = True
    cluster.world.run(3 * TTL)
    frozen.loop.resume()
    cluster.world.run(TTL)

    assert not holder.held.lost.is_set() and waiter.held is None
    cluster.complete(holder.client.kv.put("k", "v", if_held=holder.held))


def test_a_dead_holders_lock_passes_on_even_if_leadership_changes_more_often_than_its_ttl(cluster):
    cluster.complete(cluster.caller().call(locks.acquire, "it", "s-dead", 5 * SECOND, True))
    waiter, start = Holder(cluster), cluster.world.now

    while not cluster.world.run(1, lambda: waiter.held):
        transfer(cluster, followers(cluster)[0])
        assert cluster.world.now - start < 15


def test_a_waiter_whose_session_lapsed_stands_in_line_again(cluster):
    gateway = followers(cluster)[0]
    holder, waiter = Holder(cluster, cluster.leader()), Holder(cluster, gateway)
    isolate(cluster, gateway)
    cluster.await_(lambda: len(contenders(cluster)) == 1)

    cluster.network.heal()
    holder.leave()

    cluster.await_(lambda: waiter.held)
    assert not waiter.held.lost.is_set()


def test_nothing_is_granted_during_a_hold(form):
    app = sm.App("restorer")

    @app.command
    def hold(tx: sm.Transaction) -> None:
        settings.put(tx, settings.ClusterRecord(hold_until=tx.clock + 60 * SECOND))

    cluster = form(1, apps=[app])
    cluster.complete(cluster.caller().call(hold))

    waiter = Holder(cluster)

    assert not cluster.world.run(59, lambda: waiter.held)
    assert cluster.world.run(2, lambda: waiter.held)


def test_closing_a_client_releases_what_it_holds(cluster):
    holder, waiter = Holder(cluster), Holder(cluster)

    cluster.complete(holder.client.close())

    assert holder.held.lost.is_set()
    assert cluster.world.run(0.1, lambda: waiter.held)


def test_a_sessions_keys_end_with_it_unless_they_were_put_again_without_it(cluster):
    client = cluster.client()

    async def use_a_session():
        async with client.session(ttl=1) as session:
            for key in ("a", "b"):
                await client.kv.put(key, "v", session=session)
            await client.kv.put("b", "for good")
            await asyncio.sleep(5)
            assert await client.kv.get("a")
        with pytest.raises(sm.NotFound):
            await client.kv.put("late", "v", session=session)
        return await client.kv.list()

    assert [entry.key for entry in cluster.complete(use_a_session())] == ["b"]


def test_a_session_may_last_for_days_and_takes_a_transactions_keys_with_it(cluster):
    client = cluster.client()

    async def fill():
        async with client.session(ttl=2 * 86400) as session:
            await client.kv.transact({"a": "v", "b": "v"}, session=session)
            during = await client.kv.count()
        return during, await client.kv.count()

    assert cluster.complete(fill()) == (2, 0)


@pytest.mark.parametrize("options", [{"ttl": 0.5}, {"ttl": 301}, {"ttl": "10"}, {"ttl": float("nan")}, {"timeout": -1}])
def test_bad_options_are_refused(cluster, options):
    assert isinstance(Holder(cluster, **options).task.exception(), sm.Invalid)


def campaign(cluster, gateway, hook):
    async def stand():
        async with cluster.client(gateway).elect("it", hook, ttl=3):
            await asyncio.Event().wait()

    task = cluster.clients.create_task(stand())
    cluster.world.run(0.1)
    return task


def narrating(events, name):
    async def hook(held):
        events.append(f"{name} starts")
        yield
        await asyncio.sleep(0.1)
        events.append(f"{name} stops")

    return hook


def test_an_elected_hook_stops_before_the_next_starts_and_its_process_stands_again(cluster):
    events, gateway = [], followers(cluster)[0]
    campaign(cluster, gateway, narrating(events, "a"))
    second = campaign(cluster, cluster.leader(), narrating(events, "b"))

    isolate(cluster, gateway)
    cluster.await_(lambda: "b starts" in events)
    cluster.network.heal()
    cluster.await_(lambda: len(contenders(cluster)) == 2)
    second.cancel()
    cluster.await_(lambda: len(events) == 5)

    assert events == ["a starts", "a stops", "b starts", "b stops", "a starts"]


def test_an_elected_hook_that_crashes_makes_way(cluster):
    events = []

    async def crash():
        raise RuntimeError("a bug")

    crashing = campaign(cluster, None, crash)
    campaign(cluster, None, narrating(events, "b"))

    cluster.await_(lambda: events)
    assert not crashing.done()


async def bow_out():
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.Event().wait()


async def set_up_regardless():
    await bow_out()
    yield


@pytest.mark.parametrize("hook", [bow_out, set_up_regardless])
def test_an_elected_hook_that_swallows_its_cancellation_makes_way(cluster, hook):
    events = []
    first = campaign(cluster, None, hook)
    campaign(cluster, None, narrating(events, "b"))

    first.cancel()
    cluster.world.run(1)

    assert first.cancelled() and events == ["b starts"]


def test_closing_a_client_waits_for_its_elected_hook_before_it_lets_the_next_in(cluster):
    events, client = [], cluster.client()
    election = client.elect("it", narrating(events, "a"))
    cluster.complete(election.__aenter__())
    cluster.await_(lambda: events)
    campaign(cluster, None, narrating(events, "b"))

    cluster.complete(client.close())
    cluster.complete(election.__aexit__(None, None, None))

    cluster.await_(lambda: len(events) == 3)
    assert events == ["a starts", "a stops", "b starts"]


def test_a_blocking_hooks_lock_outlasts_its_teardown_however_often_its_task_is_cancelled(cluster):
    events, may_finish = [], threading.Event()

    def slow_to_stop():
        events.append("a starts")
        yield
        may_finish.wait()

    first = campaign(cluster, None, slow_to_stop)
    cluster.await_(lambda: events)
    campaign(cluster, None, narrating(events, "b"))

    for _ in range(3):
        first.cancel()
        cluster.world.run(0.5)
    during_teardown = list(events)
    may_finish.set()

    assert during_teardown == ["a starts"]
    cluster.await_(lambda: "b starts" in events)


def test_closing_a_client_leaves_none_of_its_waiters_in_line(cluster):
    Holder(cluster)
    waiter = Holder(cluster)

    cluster.complete(waiter.client.close())
    cluster.world.run(1)

    assert len(contenders(cluster)) == 1
    assert waiter.task.exception().code == "client_closed"


def test_a_locks_timeout_holds_in_an_outage_and_names_it(cluster):
    for node in cluster.nodes.values():
        node.crash()

    late = Holder(cluster, timeout=0.5)

    assert cluster.world.run(2, late.task.done)
    assert isinstance(late.task.exception(), sm.Timeout) and late.task.exception().code == "no_leader"


def test_a_writer_can_neither_list_sessions_nor_renew_a_nodes(cluster):
    cluster.complete(cluster.caller().call(users.add, users.User("eve", users.Role.WRITER, "key")))
    view, eve = cluster.leader().member.store.view, Identity("eve", users.USER, "key")
    authorization.check(builtin.combined_with([]), view, eve, store_requests.AwaitGrant("s-own"))

    with pytest.raises(sm.Denied):
        authorization.check(
            builtin.combined_with([]), view, eve, store_requests.Watch(locks.contenders.name, locks.in_line.name, "it")
        )
    with pytest.raises(sm.Denied):
        authorization.check(
            builtin.combined_with([]),
            view,
            eve,
            store_requests.Submit(Proposal([Call(heartbeats.renew.name, heartbeats.renew.pack(("n1",)))])),
        )
    with pytest.raises(sm.Invalid):
        cluster.complete(cluster.caller().call(sessions.renew, "n1"))

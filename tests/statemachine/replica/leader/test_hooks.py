"""Hooks run while their node leads, and only then."""

import asyncio
import contextlib
import itertools

import pytest

import statemachine as sm
from statemachine.replica.leader.hooks import run_hooks
from statemachine.testing.simulator.workloads import kv as workload
from tests.statemachine.simulated import await_another_leader, followers, isolate, transfer


@pytest.fixture
def app():
    return sm.App("hooked")


@pytest.fixture
def events(app):
    """What a generator hook and then a coroutine hook do, on whichever node leads."""
    seen = []

    @app.while_leader
    async def first(leader):
        seen.append("first started")
        yield
        await asyncio.sleep(0.01)
        seen.append("first stopped")

    @app.while_leader
    async def second(leader):
        seen.append("second started")
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.02)
            seen.append("second stopped")

    return seen


def test_hooks_stop_in_reverse_order_when_their_node_steps_down(form, app, events):
    cluster = form(apps=[app])
    assert events == ["first started", "second started"]

    transfer(cluster, followers(cluster)[0])
    cluster.world.run(1)

    assert [event for event in events if "stopped" in event] == ["second stopped", "first stopped"]
    assert events.count("first started") == 2


def test_a_leader_cut_off_answers_no_read_and_its_hooks_stop_within_two_election_timeouts(form, app, events):
    cluster = form(apps=[app])
    leader = cluster.leader()
    client = cluster.client(leader, timeout=5)
    cluster.complete(client.kv.put("k", "v"))

    isolate(cluster, leader)
    read = cluster.clients.create_task(client.kv.get("k"))

    assert cluster.world.run(2 * cluster.settings.election_timeout, lambda: "first stopped" in events)
    cluster.await_(read.done)
    assert isinstance(read.exception(), sm.Unavailable)
    assert cluster.complete(client.kv.get("k", stale=True)).value == b"v"


def test_a_hook_is_told_its_node_its_term_and_the_wall_time(form, app):
    seen = []

    @app.while_leader
    async def note(leader):
        seen.append((leader.node_name, leader.term, leader.now))

    cluster = form(apps=[app])
    successor = followers(cluster)[0]
    before = successor.member.host.wall_clock()

    transfer(cluster, successor)
    cluster.world.run(1)

    (_, earlier_term, _), (name, term, now) = seen[-2:]
    assert (name, term) == (successor.name, successor.member.engine.term) and term > earlier_term
    assert before <= now <= successor.member.host.wall_clock()


def test_hooks_stop_when_their_node_is_removed(form, app, events):
    cluster = form(apps=[app])

    cluster.complete(cluster.client(followers(cluster)[0]).nodes.remove(cluster.leader().name))

    assert events.count("first stopped") == 1


def test_a_hook_starts_only_after_all_that_earlier_terms_committed(form, app):
    seen = []

    @app.while_leader
    async def look(leader):
        seen.append(workload.marks(leader.view))

    cluster = form(apps=[app])
    leader = cluster.leader()
    write = cluster.clients.create_task(cluster.caller(leader).call(workload.mark, 7))
    cluster.await_(write.done)
    leader.crash()

    await_another_leader(cluster, leader)
    cluster.world.run(0.1)

    assert seen == [[], [(7, 1)]]


def test_a_proposal_from_an_earlier_term_is_refused_even_if_its_node_leads_again(form, app):
    terms = []

    @app.while_leader
    async def keep(leader):
        terms.append(leader)

    cluster = form(apps=[app])
    first = cluster.leader()
    transfer(cluster, followers(cluster)[0])
    transfer(cluster, first)

    with pytest.raises(sm.Unavailable):
        first.loop.complete(terms[0].call(workload.mark, 1))
    first.loop.complete(terms[-1].call(workload.mark, 2))

    assert workload.marks(first.member.store.view) == [(2, 1)]


def test_a_hook_that_crashes_is_restarted_ever_more_slowly(form, app):
    starts = []

    @app.while_leader
    async def crash(leader):
        starts.append(asyncio.get_running_loop().time())
        raise RuntimeError("a bug")

    cluster = form(1, apps=[app])
    cluster.world.run(3)

    gaps = [later - earlier for earlier, later in itertools.pairwise(starts)]
    assert gaps == pytest.approx([0.1, 0.2, 0.4, 0.8], abs=0.01)
    cluster.complete(cluster.client().kv.put("still", "serving"))


def test_a_hook_whose_task_group_fails_is_restarted_with_no_cancellation_pending(form, app):
    """Before Python 3.13, such a group leaves its task looking as if it were being cancelled."""
    pending = []

    async def crash():
        raise RuntimeError("a bug")

    @app.while_leader
    async def supervise(leader):
        pending.append(asyncio.current_task().cancelling())
        async with asyncio.TaskGroup() as group:
            group.create_task(crash())

    form(1, apps=[app]).world.run(1)

    assert pending[:3] == [0, 0, 0]


def test_a_hook_whose_teardown_fails_as_its_node_stops_is_not_restarted(form):
    starts = []

    async def botch(leader):
        starts.append(leader)
        yield
        raise RuntimeError("a bug")

    cluster = form(1)
    member = cluster.leader().member
    running = cluster.leader().loop.create_task(run_hooks([botch], member.engine, member.store, member.proposer))
    cluster.world.run(0.1)

    running.cancel()
    cluster.world.run(1)

    assert running.cancelled() and len(starts) == 1


def test_a_hook_that_swallows_its_demotion_as_it_sets_up_is_torn_down_at_its_yield(form, app):
    steps = []

    @app.while_leader
    async def slow_starter(leader):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        steps.append("set up")
        yield
        steps.append("torn down")

    cluster = form(3, apps=[app])
    steps.clear()

    transfer(cluster, followers(cluster)[0])
    cluster.world.run(1)

    assert steps == ["set up", "torn down"]


def test_a_hook_that_is_set_up_while_a_later_one_is_torn_down_gets_its_whole_teardown(form, app):
    steps, demoted = [], []

    @app.while_leader
    async def first(leader):
        while not demoted:
            await asyncio.sleep(0.1)
        yield
        await asyncio.sleep(2)
        steps.append("first is torn down")

    @app.while_leader
    async def second(leader):
        yield
        demoted.append(True)
        await asyncio.sleep(1)
        steps.append("second is torn down")

    cluster = form(3, apps=[app])

    transfer(cluster, followers(cluster)[0])
    cluster.world.run(4)

    assert steps == ["second is torn down", "first is torn down"]

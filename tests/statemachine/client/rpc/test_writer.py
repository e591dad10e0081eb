"""A write takes effect at most once, and its caller is told no more than is known."""

import asyncio

import pytest

import statemachine as sm
from statemachine.client.api.nodes import AsyncNodes
from statemachine.kernel import SECOND, dedup
from statemachine.model.cluster import join
from statemachine.model.kv import leases
from statemachine.protocol.join_code import JoinCode, secret_hash
from statemachine.replica.api import handlers
from statemachine.testing.simulator.workloads import kv as workload
from tests.errors import raises_code
from tests.statemachine.simulated import await_another_leader, followers, isolate


def marks(cluster):
    return cluster.complete(cluster.caller(cluster.leader()).read(workload.marks))


@pytest.fixture
def caller(cluster):
    """A client of a follower that has written once, and so is known to the cluster."""
    caller = cluster.caller(followers(cluster)[0])
    cluster.complete(caller.call(workload.mark, 0))
    return caller


def test_a_write_whose_leader_dies_before_answering_takes_effect_once(cluster, caller):
    leader, gateway = cluster.leader(), followers(cluster)[0]
    cluster.network.cut([leader.name], [gateway.name], one_way=True)
    write = cluster.clients.create_task(caller.call(workload.mark, 1))
    cluster.await_(lambda: leader.member.store.view.get(workload._mark_counts, 1))

    leader.crash()
    cluster.await_(write.done)

    assert write.exception() is None
    assert marks(cluster) == [(0, 1), (1, 1)]


def test_a_refusal_keeps_its_code_although_the_next_leader_does_not_know_its_reason(cluster, caller, monkeypatch):
    leader, gateway = cluster.leader(), followers(cluster)[0]
    cluster.complete(caller.call(leases.grant, 60 * SECOND, 7))
    cluster.network.cut([leader.name], [gateway.name], one_way=True)
    write = cluster.clients.create_task(caller.call(leases.grant, 60 * SECOND, 7))
    cluster.await_(lambda: leader.member.store.state.reasons)
    monkeypatch.setattr(dedup, "_MAX_REASONS", 0)  # A manager that has loaded a snapshot has no reasons either.
    for node in followers(cluster):
        node.member.store.state.reasons.clear()

    leader.crash()
    cluster.await_(write.done)

    with raises_code("lease_exists"):
        write.result()


def test_a_write_sent_to_a_frozen_leader_goes_to_the_next(cluster, caller):
    frozen = cluster.leader()
    frozen.loop.paused = True

    cluster.complete(caller.call(workload.mark, 1))
    frozen.loop.resume()
    cluster.world.run(2)

    assert marks(cluster) == [(0, 1), (1, 1)]


def test_a_write_that_is_in_flight_while_its_process_is_suspended_succeeds_once(cluster, caller):
    write = cluster.clients.create_task(caller.options(timeout=1).call(workload.mark, 1))
    cluster.network.cut([cluster.leader().name], [followers(cluster)[0].name], one_way=True)
    cluster.world.run(0.05)
    assert not write.done()
    cluster.clients.paused = True
    cluster.network.heal()
    cluster.world.run(30)

    cluster.clients.resume()
    cluster.await_(write.done)

    assert write.exception() is None
    assert marks(cluster) == [(0, 1), (1, 1)]


def test_a_write_with_no_quorum_is_unavailable_and_never_takes_effect(cluster, caller):
    gateway, other = followers(cluster)
    leader = cluster.leader()
    leader.crash()
    other.crash()
    cluster.world.run(0.1)

    with pytest.raises(sm.Unavailable, match="no quorum: 1 of 3 managers"):
        cluster.complete(caller.call(workload.mark, 1))

    other.start()
    await_another_leader(cluster, leader)
    cluster.world.run(5)
    assert gateway.is_up and marks(cluster) == [(0, 1)]


def test_a_write_that_reached_a_cut_off_leader_has_an_unknown_outcome_and_a_request_id(cluster):
    leader = cluster.leader()
    caller = cluster.caller(leader)
    cluster.complete(caller.call(workload.mark, 0))
    isolate(cluster, leader)

    with pytest.raises(sm.OutcomeUnknown) as raised:
        cluster.complete(caller.call(workload.mark, 1))

    client, sequence, _ = raised.value.request_id.split("/")
    assert leader.member.store.view.get(dedup.clients, client) and sequence == "2"


@pytest.mark.parametrize("first_attempt_survives", [True, False])
def test_repeating_a_write_under_its_request_id_takes_effect_once(cluster, first_attempt_survives):
    leader = cluster.leader()
    caller = cluster.caller(leader, timeout=0.5)
    cluster.complete(caller.call(workload.mark, 0))
    others = [node.name for node in followers(cluster)]
    cluster.network.cut(others, [leader.name], one_way=first_attempt_survives)
    with pytest.raises(sm.OutcomeUnknown) as raised:
        cluster.complete(caller.call(workload.mark, 1))
    leader.crash()
    successor = await_another_leader(cluster, leader)
    assert len(marks(cluster)) == 1 + first_attempt_survives

    again = cluster.client(successor).options(request_id=raised.value.request_id)
    for _ in range(2):
        cluster.complete(again.call(workload.mark, 1))

    assert marks(cluster) == [(0, 1), (1, 1)]


def unanswered(cluster, write):
    """The request ID of a write that takes effect, and whose answer is lost."""
    gateway = followers(cluster)[0]
    client = cluster.client(gateway)
    cluster.complete(client.kv.put("known", "to the cluster"))
    cluster.network.cut([cluster.leader().name], [gateway.name], one_way=True)
    with pytest.raises(sm.OutcomeUnknown) as raised:
        cluster.complete(write(client.options(timeout=0.5)))
    cluster.network.heal()
    return raised.value.request_id


def test_a_request_id_serves_no_other_write_than_its_own(cluster):
    again = cluster.client().options(request_id=unanswered(cluster, lambda client: client.kv.put("first", "1")))
    revision = cluster.complete(again.kv.put("first", "1"))

    for write, *args in ((again.kv.put, "second", "1"), (again.kv.put, "first", "2"), (again.call, workload.mark, 1)):
        with raises_code("request_id_mismatch"):
            cluster.complete(write(*args))

    assert cluster.complete(again.kv.get("first")).revision == revision


def test_a_request_id_is_kept_when_the_timeout_is_changed(cluster):
    again = cluster.client().options(request_id=unanswered(cluster, lambda client: client.call(workload.mark, 1)))

    cluster.complete(again.options(timeout=30).call(workload.mark, 1))

    assert marks(cluster) == [(1, 1)]


def test_a_request_id_takes_arguments_that_are_equal_however_they_were_made(form):
    app = sm.App("till")

    class Money(sm.Record):
        currency: str = "USD"

    @app.command
    def pay(tx: sm.Transaction, money: Money, amount: float) -> None:
        workload.mark(tx, 1)

    cluster = form(3, apps=[app])
    again = cluster.client().options(request_id=unanswered(cluster, lambda client: client.call(pay, Money(), 5)))

    cluster.complete(again.call(pay, Money("usd".upper()), 5.0))

    assert marks(cluster) == [(1, 1)]


@pytest.mark.parametrize("verb", ["submit", "apply"])
def test_a_job_that_is_repeated_in_an_outage_stays_in_doubt(cluster, verb):
    job = sm.Job(name="once", command=["true"], each=["item"])
    request_id = unanswered(cluster, lambda client: client.jobs.submit(sm.Job(name="once", command=["true"])))
    again = cluster.client(followers(cluster)[0]).options(request_id=request_id, timeout=0.5)
    for node in cluster.nodes.values():
        node.crash()

    with pytest.raises(sm.OutcomeUnknown) as raised:
        cluster.complete(getattr(again.jobs, verb)(job))

    assert raised.value.request_id == request_id


def test_a_change_whose_result_cannot_be_read_is_not_said_to_have_changed_nothing(cluster, monkeypatch):
    async def unavailable(*_):
        raise sm.Unavailable("no quorum")

    monkeypatch.setattr(AsyncNodes, "inspect", unavailable)

    with raises_code("result_unread"):
        cluster.complete(cluster.client().nodes.cordon(cluster.leader().name))


def test_an_invite_that_is_repeated_under_its_request_id_gives_a_code_that_the_cluster_knows(cluster, monkeypatch):
    monkeypatch.setattr(handlers, "certificate_fingerprint", lambda _: bytes(32))  # A simulated cluster has no CA.
    again = cluster.client().options(request_id=unanswered(cluster, lambda client: client.nodes.invite()))

    code = JoinCode.parse(cluster.complete(again.nodes.invite()).code)

    assert cluster.leader().member.store.view.get(join.codes, secret_hash(code.secret))


def test_a_request_id_stays_good_when_its_answer_comes_after_its_caller_gave_up(cluster, caller):
    leader = cluster.leader()
    leader.loop.paused = True
    hasty = cluster.clients.create_task(caller.options(timeout=0.1).call(workload.mark, 1))
    patient = cluster.clients.create_task(caller.call(workload.mark, 2))
    cluster.await_(hasty.done)
    leader.loop.resume()
    cluster.await_(patient.done)
    cluster.complete(caller.call(workload.mark, 3))

    cluster.complete(caller.options(request_id=hasty.exception().request_id).call(workload.mark, 1))

    assert marks(cluster) == [(0, 1), (1, 1), (2, 1), (3, 1)]


def test_a_request_id_that_the_cluster_has_forgotten_is_never_applied(cluster):
    _, *rest = unanswered(cluster, lambda client: client.call(workload.mark, 1)).split("/")
    before = marks(cluster)

    with pytest.raises(sm.OutcomeUnknown, match="no longer remembers"):
        cluster.complete(cluster.client().options(request_id="/".join(["lapsed-1", *rest])).call(workload.mark, 1))

    assert marks(cluster) == before


def test_a_refused_call_does_not_take_the_rest_of_its_batch_along(cluster, caller):
    @sm.App("elsewhere").command
    def unheard_of(tx: sm.Transaction) -> None:
        pass

    async def call_together():
        calls = caller.call(workload.mark, 1), caller.call(unheard_of), caller.call(workload.mark, 2)
        return await asyncio.gather(*calls, return_exceptions=True)

    assert [type(outcome) for outcome in cluster.complete(call_together())] == [type(None), sm.Conflict, type(None)]
    assert marks(cluster) == [(0, 1), (1, 1), (2, 1)]


def test_a_client_that_was_idle_until_it_lapsed_just_goes_on(cluster, caller):
    view = cluster.leader().member.store.view
    assert cluster.world.run(dedup.CLIENT_TTL + 2, lambda: not list(view.items(dedup.clients)))

    cluster.complete(caller.call(workload.mark, 1))

    assert marks(cluster) == [(0, 1), (1, 1)]


def test_results_that_are_too_large_to_keep_at_once_all_arrive(form):
    app = sm.App("large")

    @app.command
    def echo(tx: sm.Transaction, number: int) -> bytes:
        workload.mark(tx, number)
        return bytes([number]) * 2**20

    cluster = form(1, apps=[app])
    caller = cluster.caller()

    async def call_many():
        return await asyncio.gather(*(caller.call(echo, number) for number in range(12)))

    assert [result[0] for result in cluster.complete(call_many())] == list(range(12))
    assert marks(cluster) == [(number, 1) for number in range(12)]


def test_closing_a_client_ends_the_calls_that_wait(cluster, caller):
    for node in cluster.nodes.values():
        node.loop.paused = True
    sent = cluster.clients.create_task(caller.call(workload.mark, 1))
    cluster.world.run(0.1)

    cluster.complete(caller.close())

    assert isinstance(sent.exception(), sm.OutcomeUnknown)
    with raises_code("client_closed"):
        cluster.complete(caller.call(workload.mark, 2))

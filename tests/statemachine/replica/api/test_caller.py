"""A command is told who called it, and a client cannot choose what it is told."""

import msgspec
import pytest

import statemachine as sm
from statemachine.kernel import machine
from statemachine.kernel.batch import Call, Proposal, unwrap
from statemachine.model.cluster import upgrades, users
from statemachine.protocol.handshake import Hello
from statemachine.protocol.requests.store import Submit
from tests.statemachine.kernel.bench import Bench
from tests.statemachine.replica.consensus.test_roles import speaking
from tests.statemachine.simulated import followers
from transports.link import Identity

app = sm.App("audit")
ADA = Identity("ada", users.USER, "key")


class Visit(sm.Record):
    caller: str | None


visits = app.table("visits", Visit, key=int)


@app.command
def visit(tx: sm.Transaction) -> str | None:
    tx.put(visits, tx.next_token(), Visit(tx.caller))
    return tx.caller


FORGED = Submit(Proposal([Call(visit.name, visit.pack())], caller="user:root"), Identity("root", users.USER, "key"))


@pytest.fixture
def cluster(form):
    cluster = form(apps=[app])
    cluster.complete(cluster.caller().call(users.add, users.User("ada", users.Role.WRITER, "key")))
    return cluster


def submit_as(cluster, identity):
    async def converse():
        async with speaking(cluster, identity, Hello()) as ask:
            return await ask(FORGED)

    [outcome] = cluster.complete(converse())
    return visit.unpack_result(unwrap(outcome))


def test_a_command_sees_its_real_caller_on_every_replica_whatever_the_client_claims(cluster):
    follower = followers(cluster)[0]

    submit_as(cluster, ADA)
    cluster.complete(cluster.caller(follower).call(visit))
    cluster.complete(cluster.caller(follower).request(FORGED))

    expected = [Visit("user:ada"), Visit(f"node:{follower.name}"), Visit(f"node:{follower.name}")]
    cluster.await_(lambda: all(list(node.member.store.view.values(visits)) == expected for node in cluster.managers()))


def test_no_caller_is_logged_while_a_manager_may_run_release_0_1(cluster, monkeypatch):
    monkeypatch.setattr(upgrades, "is_done", lambda view: False)

    assert submit_as(cluster, ADA) is None


def test_an_entry_of_release_0_1_has_no_caller():
    bench = Bench(app)
    entry = msgspec.msgpack.encode((0.0, 0, [([(visit.name, [], 0)], None, 0)]))

    machine.apply(bench.app, bench.state, machine.decode_batch(entry))

    assert list(bench.view.values(visits)) == [Visit(None)]


def test_a_hook_calls_as_the_node_that_leads(form):
    visitor = sm.App("visitor")

    @visitor.while_leader
    async def visit_once(leader):
        await leader.call(visit)

    cluster = form(1, apps=[app, visitor])
    leader = cluster.leader()
    cluster.await_(lambda: any(leader.member.store.view.items(visits)))

    assert set(leader.member.store.view.values(visits)) == {Visit(f"node:{leader.name}")}

"""What a gateway does with reads, watches, strangers and more writes than it can take."""

import asyncio

import pytest

import statemachine as sm
from statemachine.kernel.batch import Call, Proposal
from statemachine.model.cluster import join
from statemachine.model.kv import store as kv
from statemachine.protocol import handshake
from statemachine.protocol.join_code import secret_hash
from statemachine.protocol.requests import cluster as requests, store as store_requests
from statemachine.protocol.requests.admission import JoinByCode, Subject
from statemachine.protocol.rpc import refuse_requests
from statemachine.raft.settings import Settings
from statemachine.replica.consensus import proposer
from statemachine.runtime.concurrency import running
from statemachine.testing.simulator.network import NetworkPort
from statemachine.testing.simulator.workloads import kv as workload
from tests.statemachine.simulated import followers, isolate
from transports.address import Address
from transports.channel import Channel


def test_a_read_at_a_lagging_follower_waits_for_what_was_acknowledged(form):
    cluster = form(settings=Settings(window_bytes=1, message_bytes=1))
    leader, slow = cluster.leader(), followers(cluster)[0]
    cluster.network.delays[leader.name, slow.name] = 0.2
    writer = cluster.client(leader)
    for value in "12345":
        cluster.complete(writer.kv.put("k", value))

    assert cluster.complete(cluster.client(slow).kv.get("k", stale=True)) is None
    assert cluster.complete(cluster.client(slow).kv.get("k")).value == b"5"


def test_concurrent_writes_share_entries(cluster):
    client, store = cluster.client(followers(cluster)[0]), cluster.leader().member.store
    before = store.index

    async def write_many():
        return await asyncio.gather(*(client.kv.put(f"k{n}", "v") for n in range(1000)))

    assert len(set(cluster.complete(write_many()))) == 1000
    assert store.index - before < 10


def test_a_leader_with_no_quorum_queues_only_so_much(cluster):
    leader = cluster.leader()
    isolate(cluster, leader)
    proposal = Proposal([Call(kv.put.name, kv.put.pack("k", bytes(kv.MAX_VALUE)))])

    async def flood():
        for _ in range(2 * proposer.MAX_QUEUED_BYTES // kv.MAX_VALUE):
            leader.member.proposer.submit(proposal, leader.member.engine.term)
            await asyncio.sleep(0.001)

    with pytest.raises(sm.Unavailable, match="limit of 32 MiB"):
        leader.loop.complete(flood())


def test_a_command_that_the_leader_does_not_know_never_reaches_the_log(cluster):
    @sm.App("elsewhere").command
    def unheard_of(tx: sm.Transaction) -> None:
        pass

    with pytest.raises(sm.Conflict, match=r"elsewhere\.unheard_of@1"):
        cluster.complete(cluster.caller().call(unheard_of))

    cluster.complete(cluster.client().kv.put("still", "serving"))


def test_a_command_that_raises_fails_for_its_caller_and_the_cluster_goes_on(form):
    app = sm.App("faulty")

    @app.command
    def divide(tx: sm.Transaction) -> float:
        workload.mark(tx, 1)
        return 1 / 0

    cluster = form(apps=[app])

    with pytest.raises(sm.CommandFailed, match="ZeroDivisionError"):
        cluster.complete(cluster.caller().call(divide))

    assert cluster.complete(cluster.caller().read(workload.marks)) == []
    assert cluster.complete(cluster.client().check()).consistent


def test_a_watch_follows_its_row_across_a_snapshot_and_a_restart(form):
    cluster = form(settings=Settings(compaction_bytes=1000))
    gateway, writer, seen = followers(cluster)[0], cluster.client(cluster.leader()), []

    async def watch():
        async for rows in cluster.caller(gateway).watch(kv.entries, "k"):
            seen.append(rows["k"].value if rows else None)

    cluster.clients.create_task(watch())
    cluster.await_(lambda: seen == [None])
    isolate(cluster, gateway)
    for number in range(100):
        cluster.complete(writer.kv.put("k", str(number)))
    cluster.world.run(7)
    cluster.network.heal()
    cluster.await_(lambda: seen[-1] == b"99")
    assert cluster.counts["snapshot installed"]

    gateway.crash()
    cluster.complete(writer.kv.delete("k"))
    gateway.start()
    cluster.await_(lambda: seen[-1] is None)


async def ask_as_a_stranger(cluster, request):
    link = await cluster.dial(NetworkPort("stranger", cluster.clients), cluster.leader().config.address)
    await handshake.greet(link, handshake.Hello())
    channel = Channel(link)
    async with running(channel.run(refuse_requests)):
        return await requests.ask(channel, request)


def test_release_0_1_cannot_join_an_upgraded_cluster_as_a_manager(cluster):
    cluster.complete(cluster.caller().call(join.invite, secret_hash(b"code"), "manager", 3600 * 10**6, 1))
    join_request = join.JoinRequest("id", "key", Address("old", 1), "old")

    with pytest.raises(sm.Conflict, match=r"old runs raftctl 0\.1\.0"):
        cluster.complete(ask_as_a_stranger(cluster, JoinByCode(b"code", join_request, Subject(b"", ("old",)))))


@pytest.mark.parametrize(
    "request_",
    [
        store_requests.Read(kv.get.name, kv.get.pack("k")),
        store_requests.Submit(Proposal([Call(kv.put.name, kv.put.pack("k", b"v"))])),
        store_requests.Backup(),
        JoinByCode(
            b"a guess",
            join.JoinRequest("id", "key", Address("stranger", 1), "stranger"),
            Subject(b"", ("stranger",)),
        ),
    ],
    ids=lambda request: type(request).__name__,
)
def test_a_stranger_without_a_code_reads_nothing_and_logs_nothing(cluster, request_):
    cluster.world.run(1)
    digests = [node.member.store.state.hash_sum for node in cluster.nodes.values()]

    with pytest.raises(sm.Denied):
        cluster.complete(ask_as_a_stranger(cluster, request_))

    assert [node.member.store.state.hash_sum for node in cluster.nodes.values()] == digests
    assert not any(b"enrol" in entry[0] and b"stranger" in entry[0] for entry in cluster.leader().disk.entries.values())

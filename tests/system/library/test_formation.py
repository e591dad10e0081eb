"""Peers that share a secret form one cluster, with nobody there."""

import asyncio
import contextlib
import shutil

import pytest

import statemachine as sm
from statemachine.replica.shared_secret import StaticCluster
from statemachine.runtime.concurrency import running
from tests.statemachine.kernel import bank
from tests.system.harness import TIMEOUT, eventually
from tests.system.library.relay import relaying
from tests.system.library.rigs import SECRET, at_once, new_peers, status_of
from transports.address import Address


@contextlib.asynccontextmanager
async def waiting(data_dir, peers, listen, secret=SECRET):
    """A peer that must not find its place while the block runs."""

    async def start():
        async with sm.AsyncReplica.start(data_dir, peers=peers, secret=secret, listen=listen):
            pass

    async with running(start()) as starting:
        yield
        assert not starting.done()


async def await_complaint(data_dir, words):
    async with asyncio.timeout(TIMEOUT), sm.connect_async(data_dir) as client:
        while words not in (await client.status()).checks[0].detail:
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("secret", ["", "hunter2", "a" * 64])
def test_a_weak_secret_is_refused(tmp_path, secret):
    with pytest.raises(sm.Invalid, match="at least 32 characters"):
        sm.Replica.start(tmp_path / "a", peers=new_peers(), secret=secret)


async def test_no_cluster_forms_while_a_peer_is_missing_or_has_another_secret(tmp_path):
    peers = new_peers()
    async with waiting(tmp_path / "a", peers, peers[0]), waiting(tmp_path / "b", peers, peers[1]):
        await await_complaint(tmp_path / "a", f"waiting for {peers[2]}: nothing listens there")

        async with waiting(tmp_path / "c", peers, peers[2], secret=SECRET[::-1]):
            await await_complaint(tmp_path / "a", f"{peers[2]}: it does not have the same secret")
            await await_complaint(tmp_path / "c", f"{peers[0]}: it does not have the same secret")

    assert not any(tmp_path.glob("*/raft"))


async def test_a_relay_that_ends_tls_can_neither_pass_the_proof_nor_learn_the_secret(tmp_path):
    *peers, hidden = new_peers()
    async with (
        relaying(peers[1], hidden) as seen,
        waiting(tmp_path / "a", peers, peers[0]),
        waiting(tmp_path / "b", peers, hidden),
    ):
        await await_complaint(tmp_path / "a", "terminates TLS")

    traffic = b"".join(seen)
    assert b"terminates TLS" in traffic
    assert SECRET.encode() not in traffic
    assert StaticCluster.of([Address.parse(hidden)], SECRET).key not in traffic


def test_a_peer_that_lacks_the_founders_app_does_not_join(tmp_path):
    first, second = peers = new_peers(2)

    async def story():
        founding = sm.AsyncReplica.start(tmp_path / "a", bank.app, peers=peers, secret=SECRET, listen=first)
        async with running(founding.__aenter__()), asyncio.timeout(TIMEOUT):
            await (await sm.AsyncReplica.start(tmp_path / "b", peers=peers, secret=SECRET, listen=second)).close()

    with pytest.raises(sm.Conflict, match="the managers run the app 'bank'"):
        asyncio.run(story())


@pytest.mark.thorough
def test_a_wiped_peer_takes_its_old_place_but_only_with_the_secret(replicas):
    peers = new_peers()

    def start(peer):
        return replicas.enter_context(sm.Replica.start(replicas.root / peer, peers=peers, secret=SECRET, listen=peer))

    async def try_another_secret(peer):
        async with waiting(replicas.root / peer, peers, peer, secret=SECRET[::-1]):
            await await_complaint(replicas.root / peer, "does not have the same secret")

    nodes = dict(zip(peers, at_once(start, peers), strict=True))
    witness = nodes[peers[2]]
    witness.kv.put("founded", "once")

    for peer in peers[:2]:  # The founder, then another.
        former = nodes[peer].status().node.id
        nodes[peer].close()
        shutil.rmtree(replicas.root / peer)
        asyncio.run(try_another_secret(peer))
        assert former in [node.id for node in witness.nodes.list()]

        assert start(peer).kv.get("founded").value == b"once"
        members = witness.nodes.list()
        assert sorted(node.address for node in members) == peers
        assert former not in [node.id for node in members]


@pytest.mark.thorough
def test_daemons_started_one_by_one_wait_for_each_other_and_can_be_stopped_meanwhile(cluster):
    peers = new_peers(2)
    cluster.env["RAFTCTL_CLUSTER_SECRET"] = SECRET
    first, second = (cluster.node(listen=peer) for peer in peers)

    def options(node):
        return "--peers", ",".join(peers), "--listen", node.listen, "--name", node.name

    with first.spawn("start", *options(first)) as starting:
        with second.spawn("start", *options(second), env=second.env | {"RAFTCTL_CLUSTER_SECRET": SECRET[::-1]}):
            assert not status_of(second.data_dir).healthy
            assert second.stop()["changed"]
        asyncio.run(await_complaint(first.data_dir, f"{peers[1]}: nothing listens there"))
        assert first.json("status", code=1)["node"]["state"] == "joining"
        assert "has started, and is waiting for 127." in starting.communicate(timeout=TIMEOUT)[1]
        assert starting.returncode == 0

    second.start(*options(second))

    eventually(lambda: second.is_healthy() and status_of(first.data_dir).healthy)
    assert status_of(first.data_dir).leader == status_of(second.data_dir).leader


@pytest.mark.thorough
def test_a_daemons_tasks_cannot_read_the_secrets_that_it_was_started_with(cluster):
    [peer], code = new_peers(1), "rc1-not-for-tasks"
    node = cluster.node(listen=peer)
    env = node.env | {"RAFTCTL_CLUSTER_SECRET": SECRET, "RAFTCTL_JOIN_CODE": code}

    with node.spawn("start", "--peers", peer, "--listen", peer, "--foreground", env=env) as daemon:
        try:
            eventually(lambda: (status := node.status()) and status.healthy)
            seen = node.run("run", "sh", "-c", f"cat /proc/{daemon.pid}/environ; env").stdout
        finally:
            daemon.terminate()

    assert "PATH=" in seen and SECRET not in seen and code not in seen

"""Managers are added and removed one at a time, and no operator's request can cost the cluster its quorum."""

import asyncio
from dataclasses import replace

import pytest

import statemachine as sm
from statemachine.kernel.errors import Removed
from statemachine.model.cluster import nodes
from statemachine.protocol import handshake
from statemachine.raft.compaction import Compactor
from statemachine.testing.simulator.disk import SimulatedDisk
from statemachine.testing.simulator.network import NetworkPort
from tests.errors import raises_code
from tests.statemachine.simulated import followers, isolate
from transports.link import Identity


def voters(cluster):
    return set(cluster.leader().member.engine.voters)


def remove(cluster, node):
    gateway = next(other for other in cluster.nodes.values() if other.is_up and other is not node)
    return cluster.complete(cluster.client(gateway).nodes.remove(node.name))


def test_a_joiner_votes_only_once_it_has_caught_up(form, monkeypatch):
    cluster = form(1)
    founder = cluster.leader()
    with monkeypatch.context() as snapshots_are_lost:
        snapshots_are_lost.setattr(Compactor, "receive", lambda *_: None)
        joiner = cluster.complete(cluster.join(founder))

        cluster.world.run(5)

        assert joiner.name in founder.loop.complete(founder.member.engine.confirm_members())
        assert voters(cluster) == {founder.name}

    cluster.await_(lambda: joiner.name in voters(cluster))


@pytest.mark.parametrize("entries_behind", [1000, 0])
def test_a_joiner_that_dies_never_costs_the_quorum(form, entries_behind):
    cluster = form(1)
    founder = cluster.leader()
    joiner = cluster.complete(cluster.join(founder))
    engine = founder.member.engine
    cluster.await_(lambda: engine.commit - engine.responsive().get(joiner.name, 0) <= entries_behind)

    joiner.crash(silently=True)
    cluster.world.run(5)

    cluster.complete(cluster.client(founder).kv.put("k", "v"))
    assert remove(cluster, joiner) == joiner.name


def test_a_removed_node_is_told_and_stops_and_cannot_return(cluster):
    leaver = followers(cluster)[0]

    remove(cluster, leaver)
    cluster.await_(lambda: leaver.halted)
    assert isinstance(leaver.halted, Removed)
    assert len(voters(cluster)) == 2

    term = cluster.leader().member.engine.term
    leaver.start()
    cluster.await_(lambda: leaver.halted)
    assert cluster.leader().member.engine.term == term


def test_the_leader_can_be_removed(cluster):
    leaver = cluster.leader()

    remove(cluster, leaver)

    assert voters(cluster) == set(cluster.nodes) - {leaver.name}
    cluster.await_(lambda: leaver.halted)


def test_a_dead_node_can_be_removed_and_is_told_when_it_comes_back(cluster):
    dead = followers(cluster)[0]
    dead.crash()

    remove(cluster, dead)
    log_end = dead.disk.head.last_index
    dead.start()

    cluster.await_(lambda: isinstance(dead.halted, Removed))
    assert dead.disk.head.last_index == log_end


def test_a_cluster_can_shrink_to_one_manager_and_no_further(cluster):
    first, second, last = cluster.nodes.values()
    remove(cluster, first)
    cluster.await_(lambda: first.halted)
    remove(cluster, second)

    with raises_code("last_voter"):
        cluster.complete(cluster.client(last).nodes.remove(last.name))
    assert voters(cluster) == {last.name}


def test_a_removal_that_would_leave_no_live_quorum_is_refused_with_the_arithmetic(cluster):
    dead, alive = followers(cluster)
    dead.crash()

    with raises_code("quorum_would_be_lost", "2 managers", "quorum is 2", "only 1"):
        remove(cluster, alive)

    cluster.world.run(5)
    assert len(voters(cluster)) == 3


def test_a_manager_that_froze_a_moment_ago_does_not_count_as_live(cluster):
    frozen, alive = followers(cluster)
    frozen.loop.paused = True

    with raises_code("quorum_would_be_lost", "only 1"):
        cluster.complete(cluster.client(alive).nodes.remove(alive.name))


def test_two_removals_at_once_go_one_at_a_time(form):
    cluster = form(5)
    client = cluster.client(cluster.leader())

    async def remove_two():
        removals = [client.nodes.remove(node.name) for node in followers(cluster)[:2]]
        return await asyncio.gather(*removals)

    sizes = []
    engine = cluster.leader().member.engine
    cluster.leader().loop.create_task(engine.role_changed.wait(lambda: sizes.append(len(engine.voters))))

    removed = cluster.complete(remove_two())

    assert sizes == [4, 3]
    assert voters(cluster) == set(cluster.nodes) - set(removed)


def test_a_removal_that_is_stuck_behind_a_dead_manager_does_not_block_removing_that_one(cluster):
    leader, (leaver, dead) = cluster.leader(), followers(cluster)
    cluster.clients.create_task(cluster.client(leader, timeout=60).nodes.remove(leaver.name))
    cluster.await_(lambda: any(node.leaving for node in nodes.managers(leader.member.store.view)))
    dead.crash()
    cluster.world.run(3)
    assert len(voters(cluster)) == 3

    remove(cluster, dead)

    cluster.await_(lambda: voters(cluster) == {leader.name})


def test_a_removal_that_its_leader_did_not_finish_is_finished_by_the_next(form):
    cluster = form(5)
    leader, (leaver, gateway, *_) = cluster.leader(), followers(cluster)
    removal = cluster.clients.create_task(cluster.client(gateway).nodes.remove(leaver.name))
    cluster.await_(lambda: any(node.leaving for node in nodes.managers(leader.member.store.view)))

    leader.crash()

    cluster.await_(removal.done)
    assert removal.result() == leaver.name


def test_a_new_node_at_a_voters_address_is_never_taken_for_it(form):
    cluster = form(checked=False)
    wiped, other = followers(cluster)
    wiped.crash()
    cluster.world.run(0.1)
    wiped.disk, wiped.config = SimulatedDisk(), replace(wiped.config, id="newcomer")
    wiped.start()
    wiped.port.identity = Identity("newcomer", "manager", "another key")

    isolate(cluster, other)

    with pytest.raises((sm.Unavailable, sm.OutcomeUnknown)):
        cluster.complete(cluster.client(cluster.leader(), timeout=5).kv.put("k", "v"))


@pytest.mark.parametrize(
    ("identity", "incarnation", "refusal"),
    [
        (None, "first", ["not_a_manager"]),
        (Identity("n9", "runner", "key"), "first", ["not_a_manager"]),
        (Identity("n2", "manager", "another key"), "first", ["wrong_node_key", "n2"]),
        (Identity("n2", "manager", "n2"), "second", ["wrong_incarnation"]),
    ],
)
def test_only_this_incarnations_managers_speak_raft(cluster, identity, incarnation, refusal):
    async def greet():
        link = await cluster.dial(
            NetworkPort("elsewhere", cluster.clients, identity), cluster.nodes["n1"].config.address
        )
        await handshake.greet(link, handshake.Hello(incarnation=incarnation))

    with raises_code(*refusal):
        cluster.complete(greet())


def test_a_manager_that_missed_a_join_follows_the_joiner_when_it_leads(cluster):
    absent, old_leader = followers(cluster)[0], cluster.leader()
    absent.crash()
    joiner = cluster.complete(cluster.join(old_leader))
    cluster.await_(lambda: joiner.name in voters(cluster))
    cluster.complete(cluster.client(joiner).transfer_leadership(joiner.name))

    old_leader.crash()
    absent.start()

    cluster.complete(cluster.client(absent).kv.put("k", "v"))


def test_a_manager_that_a_recovery_left_behind_is_told_why_it_has_no_quorum(form):
    cluster = form(2)
    recovered, left_behind = cluster.nodes.values()
    recovered.crash()
    recovered.config = replace(recovered.config, incarnation="second")
    recovered.start()
    cluster.world.run(3)

    checks = cluster.complete(cluster.client(left_behind).status()).checks
    (quorum,) = [check for check in checks if check.name == "quorum"]

    assert "n1 refuses: it is in another incarnation" in quorum.detail

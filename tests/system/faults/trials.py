"""Trials that the test suite runs briefly and the soak runs at length. Each returns its figures."""

import asyncio
import os
import time
from collections import Counter
from random import Random

import statemachine as sm
from statemachine.testing.simulator.linearizability import find_violation
from tests.system.faults.checks import assert_agreement, assert_nothing_lost, no_election
from tests.system.faults.clients import Contenders, Writers
from tests.system.faults.disks import LoopDisk

MIB = 2**20
_FAULTS = [(fault, role) for fault in ("kill", "pause") for role in ("leader", "follower")]


def kills_and_pauses(cluster, rounds, seed):
    """Every four rounds hold each fault once. The seed fixes the faults and the clients' choices, but not timing."""
    random, injected = _seeded(seed), Counter()
    plan = [fault for _ in range(0, rounds, len(_FAULTS)) for fault in random.sample(_FAULTS, len(_FAULTS))]
    cluster.form(3)
    first_term = cluster.leader().status().term

    with Contenders(cluster.nodes * 2, seed) as clients:
        clients.await_writes()
        for fault, role in plan[:rounds]:
            victim = cluster.leader() if role == "leader" else random.choice(cluster.followers())
            duration = random.uniform(0.1, 3)  # On both sides of an election timeout.
            if fault == "kill":
                victim.kill()
                time.sleep(duration / 2)
                cluster.start(victim)
            else:
                victim.pause()
                time.sleep(duration)
                victim.resume()
            injected[f"{role} {fault}s"] += 1
            clients.await_writes()

    for node in cluster.nodes:
        with node.connect() as client:
            for key in clients.KEYS:
                clients.read(client.kv, key)
    violation = find_violation(clients.history)
    assert violation is None, violation
    assert_agreement(*cluster.nodes)
    return {
        **injected,
        "terms": cluster.leader().status().term - first_term,
        "operations checked": len(clients.history),
        "unknown outcomes": sum(operation.end is None for operation in clients.history),
    }


def power_losses(cluster, mount, rounds, seed):
    """Each manager has a disk of its own, so that one's sync does not flush another's writes."""
    random, acknowledged = _seeded(seed), set()
    disks = [mount(LoopDisk) for _ in range(3)]
    nodes = [cluster.add(data_dir=disk.path / "node") for disk in disks]

    for _ in range(rounds):
        with Writers(nodes * 2, timeout=1) as writers:
            writers.await_writes(random.randint(10, 300))
            for node in nodes:  # Frozen first, so that none of them sees a disk fail.
                node.pause()
            for disk in disks:
                disk.cut_power()
            cluster.processes.end()
        for disk in disks:
            disk.restore_power()
        cluster.start(*nodes)

        acknowledged |= writers.acknowledged
        assert_nothing_lost(random.choice(nodes), acknowledged)
        assert_agreement(*nodes)
    return {"power losses": rounds, "acknowledged writes checked": len(acknowledged)}


def join_under_load(cluster, state_size, value_size):
    cluster.form(3)
    keys = [f"state/{number}" for number in range(state_size // value_size)]
    put_random_values(cluster.leader(), keys, value_size)

    with no_election(cluster), Writers(cluster.nodes) as writers:
        writers.await_writes()
        start = time.monotonic()
        joiner = cluster.add()
        seconds = time.monotonic() - start
        writers.await_writes()

    assert not writers.failures, writers.failures
    assert "installed the leader's snapshot" in joiner.log()
    assert joiner.is_healthy()
    assert_nothing_lost(joiner, writers.acknowledged)
    assert_agreement(*cluster.nodes)
    return {
        "values": len(keys),
        "seconds to join": round(seconds, 1),
        "writes meanwhile": len(writers.acknowledged),
        "slowest write in ms": round(1000 * writers.slowest),
    }


def put_random_values(node, keys, value_size):
    """Write an incompressible value to each key, many at a time."""
    remaining = iter(keys)

    async def write(client):
        for key in remaining:
            await client.kv.put(key, os.urandom(value_size))

    async def write_all():
        async with sm.connect_async(node.data_dir, timeout=60) as client:
            await asyncio.gather(*(write(client) for _ in range(min(128, 2 * MIB // value_size))))

    asyncio.run(write_all())


def _seeded(seed):
    print(f"\nseed {seed}")
    return Random(seed)

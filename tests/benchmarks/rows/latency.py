"""The median latency of one writer, who goes through each of the three members in turn."""

import time
from statistics import median
from typing import NamedTuple

from tests.benchmarks import load
from tests.benchmarks.run import alternate
from tests.benchmarks.sides import etcd, ours
from tests.benchmarks.table import Figure, at_most

_WARM_UP = 30


class Medians(NamedTuple):
    overall: float
    leader: float
    followers: float


def measure(run):
    rounds, puts = run.size((5, 600), quick=(2, 150))

    def once(side):
        store, doors = side
        return load.apart(_write_alone, doors, store.members.index(store.leader()), puts)

    with ours.running(run.root) as us, etcd.running(run.root) as peer:
        samples = alternate(rounds, once, (us, us.doors), (peer, peer.doors), (us, us.sockets))
    tls, theirs, unix = (Medians(*zip(*side, strict=True)) for side in samples)
    yield Figure("ms a put, one writer", tls.overall, "aetcd", theirs.overall, at_most(1.1))
    yield Figure("through the leader", tls.leader, "aetcd", theirs.leader)
    yield Figure("through the followers", tls.followers, "aetcd", theirs.followers)
    yield Figure("through all, by Unix socket", unix.overall, "aetcd", theirs.overall)


async def _write_alone(doors, leader, puts):
    through_leader, through_followers = [], []
    async with load.clients(doors) as members:
        for turn in range(-_WARM_UP, puts):
            member, value = turn % len(members), load.value(turn)
            began = time.perf_counter()
            await members[member].put("alone", value)
            if turn >= 0:
                (through_leader if member == leader else through_followers).append(1000 * (time.perf_counter() - began))
        for client in members:
            assert await client.get("alone") == value
    return Medians(median(through_leader + through_followers), median(through_leader), median(through_followers))

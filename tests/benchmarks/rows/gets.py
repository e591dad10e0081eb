"""Linearizable gets from 64 concurrent readers, spread over three members."""

import asyncio

from tests.benchmarks import load
from tests.benchmarks.run import alternate
from tests.benchmarks.sides import etcd, ours
from tests.benchmarks.table import Figure, at_least

READERS, KEYS = 64, 256


def measure(run):
    rounds, seconds = run.size((3, 3), quick=(2, 1))

    def once(doors):
        return load.apart(_read, doors, seconds)

    with ours.running(run.root) as us, etcd.running(run.root) as peer:
        tls, theirs, unix = alternate(rounds, once, us.doors, peer.doors, us.sockets)
    yield Figure(f"gets/s, {READERS} readers", tls, "aetcd", theirs, at_least(6))
    yield Figure("the same by Unix socket", unix, "aetcd", theirs)


async def _read(doors, seconds):
    entries = [(f"read/{number}", load.value(number)) for number in range(KEYS)]

    async def get(client, reader, turn):
        key, value = entries[(reader + turn) % KEYS]
        assert await client.get(key) == value

    async with load.clients(doors) as members:
        await asyncio.gather(*(members[0].put(key, value) for key, value in entries))
        return await load.rate(members, READERS, seconds, get)

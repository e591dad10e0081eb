"""The delay from the start of a put until the last of 1,000 watchers has its value.

The watchers are dealt out over clients of all three members. A few clients with many watches each is the case that
sharing a change helps most, and a client for each watcher is the one that it cannot help.
"""

import asyncio
import time
from statistics import median

from statemachine.runtime.concurrency import stop
from tests.benchmarks import load
from tests.benchmarks.run import alternate
from tests.benchmarks.sides import etcd, ours
from tests.benchmarks.table import Figure, at_most

WATCHERS = 1000
_WARM_UP = 3


def measure(run):
    rounds, puts = run.size((5, 50), quick=(2, 10))
    with ours.running(run.root) as us, etcd.running(run.root) as peer:
        for work, clients in ((f"ms to {WATCHERS:,} watchers, 3 clients", 3), ("with a client for each", WATCHERS)):

            def once(side, clients=clients):
                return load.apart(_time_puts, side.doors, clients, puts)

            mine, theirs = alternate(rounds, once, us, peer)
            yield Figure(work, mine, "aetcd", theirs, at_most(1))


async def _time_puts(doors, clients, puts):
    key, delays = f"watched/{time.time_ns():x}", []

    async def follow(values):
        async for value in values:
            received.append(value)
            if len(received) == WATCHERS:
                all_received.set()

    received, all_received = [], asyncio.Event()
    async with load.clients([doors[number % len(doors)] for number in range(clients)]) as members:
        watches = [await members[number % clients].watch(key) for number in range(WATCHERS)]
        following = [asyncio.create_task(follow(values)) for values in watches]
        for turn in range(-_WARM_UP, puts):
            await asyncio.sleep(0.05)
            began = time.perf_counter()
            await members[turn % len(doors)].put(key, load.value(turn))
            await all_received.wait()
            delays.append(1000 * (time.perf_counter() - began))
            assert received == [load.value(turn)] * WATCHERS
            received.clear()
            all_received.clear()
        await stop(*following)
    return median(delays[_WARM_UP:])

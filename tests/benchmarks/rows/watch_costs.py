"""What watches cost: a large put to 2,000 of them, puts beside quiet ones, a long start, and 10,000 at once.

It also times the largest atomic delete, which is the most changes that one command gives to watches and history.
"""

import asyncio
import random
import time

import psutil

import statemachine as sm
from statemachine.model.kv.store import MAX_ATOMIC
from tests.benchmarks import load
from tests.benchmarks.run import alternate
from tests.benchmarks.sides import ours
from tests.benchmarks.table import Figure, at_most
from tests.system.library.test_watches import peak_memory

WATCHERS, CLIENTS, MANY = 2000, 200, 10_000
_WRITERS, _BATCH = 256, 1000


def measure(run):
    rounds, puts, keys = run.size((3, 60_000, 200_000), quick=(1, 20_000, 50_000))
    with ours.running(run.root, size=1) as us:
        (node,), (door,) = us.members, us.doors
        grown = load.apart(_put_large, door, node.pid)
        yield Figure(f"MiB more for 1 MB to {WATCHERS:,} watchers", [grown], goal=at_most(128))

        watched, alone = alternate(
            rounds, lambda count: load.apart(_put_elsewhere, door, node.pid, count, puts), WATCHERS, 0
        )
        yield Figure(f"CPU s for {puts:,} puts elsewhere", watched, "no watchers", alone, at_most(1.5))

        yield Figure(f"s to open {MANY:,} watches in a client", [load.apart(_open_many, door) for _ in range(rounds)])

        delays = [load.apart(_delete_many, door) for _ in range(rounds)]
        yield Figure(f"ms of the slowest read beside a delete of {MAX_ATOMIC:,} keys", delays)

        with node.connect() as client:
            for start in range(0, keys, _BATCH):
                client.kv.transact({f"many/{number}": b"v" for number in range(start, start + _BATCH)})
        watch, mirror = alternate(rounds, lambda read: load.apart(read, node.data_dir, keys), _watch, _mirror)
        yield Figure(f"s for a blocking watch of {keys:,} keys", watch, "mirror", mirror, at_most(3))


async def _put_large(door, pid):
    value = random.randbytes(10**6)

    async def receive(values):
        assert await anext(values) == value

    async with load.clients([door] * CLIENTS) as members:
        watches = [await members[number % CLIENTS].watch("large") for number in range(WATCHERS)]
        before = psutil.Process(pid).memory_info().rss
        await asyncio.gather(members[0].put("large", value), *map(receive, watches))
    return (peak_memory(pid) - before) / 2**20


async def _put_elsewhere(door, pid, watchers, puts):
    async def write(client, writer):
        for turn in range(puts // _WRITERS):
            await client.put(f"elsewhere/{writer}", load.value(turn))

    async with load.clients([door] * CLIENTS) as members:
        watches = [await members[number % CLIENTS].watch("quiet") for number in range(watchers)]
        before = sum(psutil.Process(pid).cpu_times()[:2])
        await asyncio.gather(*(write(members[0], writer) for writer in range(_WRITERS)))
        spent = sum(psutil.Process(pid).cpu_times()[:2]) - before
        await members[0].put("quiet", b"at last")
        assert all(value == b"at last" for value in await asyncio.gather(*map(anext, watches)))
        await members[0].cluster.kv.delete("quiet")
    return spent


async def _open_many(door):
    """The time includes a first change to each watch, which shows that it is open on the manager."""
    names = [f"{time.time_ns():x}/{number}/" for number in range(MANY)]
    async with door.open() as client:
        began = time.perf_counter()
        watches = await asyncio.gather(*map(client.watch, names))
        for start in range(0, MANY, _BATCH):
            await client.cluster.kv.transact(dict.fromkeys(names[start : start + _BATCH], b"v"))
        assert await asyncio.gather(*map(anext, watches)) == [b"v"] * MANY
        return time.perf_counter() - began


async def _delete_many(door):
    prefix, slowest = f"{time.time_ns():x}/", 0
    async with load.clients([door] * 2) as (writer, reader):
        for start in range(0, MAX_ATOMIC, _BATCH):
            await writer.cluster.kv.transact(
                {f"{prefix}{each}": load.value(each) for each in range(start, start + _BATCH)}
            )
        deleting = asyncio.create_task(writer.cluster.kv.delete_prefix(prefix))
        while not deleting.done():
            began = time.perf_counter()
            await reader.get("other")
            slowest = max(slowest, time.perf_counter() - began)
        assert deleting.result() == MAX_ATOMIC
    return 1000 * slowest


def _watch(data_dir, keys):
    with sm.connect(data_dir) as client:
        began = time.perf_counter()
        with client.kv.watch("many/") as changes:
            assert len({next(changes).key for _ in range(keys)}) == keys
        return time.perf_counter() - began


def _mirror(data_dir, keys):
    with sm.connect(data_dir) as client:
        began = time.perf_counter()
        assert len(client.kv.mirror("many/")) == keys
        return time.perf_counter() - began

"""The CPU time that a put costs one manager, with an encryption key and without."""

import asyncio
import os
from functools import partial

import psutil

from tests.benchmarks import load
from tests.benchmarks.run import alternate
from tests.benchmarks.sides import ours
from tests.benchmarks.table import Figure
from tests.system.stored_bytes import new_key

LOADS = (1, 256, 1000), (256, 256, 40), (8, 2**16, 65)
"""Each load's writers, the bytes of a value, and the puts of a writer in one round."""


def measure(run):
    rounds, key = run.size(5, quick=2), new_key(run.root / "key")
    with (
        ours.running(run.root / "encrypted", "--encryption-key", key, size=1) as encrypted,
        ours.running(run.root / "plain", size=1) as plain,
    ):
        for writers, size, puts in LOADS:
            with_key, without = alternate(rounds, partial(_cost, writers, size, puts), encrypted, plain)
            yield Figure(f"µs of CPU a put, {writers} writers, {size:,} bytes", with_key, "no key", without)


def _cost(writers, size, puts, side):
    daemon = psutil.Process(side.members[0].pid)
    before = sum(daemon.cpu_times()[:2])
    load.apart(_write, side.doors[0], writers, size, puts)
    return 1e6 * (sum(daemon.cpu_times()[:2]) - before) / (writers * puts)


async def _write(door, writers, size, puts):
    async def write(key):
        for _ in range(puts):
            await client.put(key, os.urandom(size))

    async with door.open() as client:
        await asyncio.gather(*(write(f"key/{number}") for number in range(writers)))

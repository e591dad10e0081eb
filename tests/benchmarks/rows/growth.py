"""Whether a manager's memory and disk grow with ten million writes to the same thousand keys.

Both rise and fall with each compaction. They count as flat if their peak over the second half of the writes is within a
tenth of their peak over the first.
"""

import asyncio
import contextlib

import psutil

from tests.benchmarks import load
from tests.benchmarks.rows.idle import resident
from tests.benchmarks.rows.puts import WRITERS
from tests.benchmarks.sides import ours
from tests.benchmarks.table import Figure, at_most

KEYS = 1000
_SAMPLE_EVERY = 2000


def measure(run):
    writes = run.size(10**7, quick=40_000)
    with ours.running(run.root, size=1) as us:
        samples = load.apart(_overwrite, us.doors, writes, {node.pid: node.data_dir for node in us.members})
    for name, series in zip(("resident", "on disk"), zip(*samples, strict=True), strict=True):
        first, second = max(series[: len(series) // 2]), max(series[len(series) // 2 :])
        yield Figure(f"peak MiB {name}, {writes:,} writes", [second], "first half", [first], at_most(1.1))


async def _overwrite(doors, writes, managers):
    """The most memory and the most disk of any manager, every so many writes."""
    samples, written, numbers = [], {}, iter(range(writes))

    async def write(client, writer):
        for turn, number in enumerate(numbers):
            key = f"same/{writer + WRITERS * (turn % len(range(writer, KEYS, WRITERS)))}"
            written[key] = load.value(number)
            await client.put(key, written[key])
            if number % _SAMPLE_EVERY == 0:
                memory = max(resident(psutil.Process(pid)) for pid in managers)
                samples.append((memory, max(map(_stored, managers.values()))))

    async with load.clients(doors) as members:
        await asyncio.gather(*(write(members[writer % len(members)], writer) for writer in range(WRITERS)))
        assert await members[0].list("same/") == written
    return samples


def _stored(directory):
    size = 0
    for path in directory.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            size += path.stat().st_size
    return size / 2**20

"""Short tasks from submit to complete, through each one's API, on one node with room for all at once.

Nomad reports a short task on a tick of about a second, and jobs that came back to back would each wait a whole one.
So on both sides a job follows a random pause, and ours is also held against the fastest that Nomad ever was.
"""

import asyncio
import random
import shutil
import time

from tests.benchmarks import load
from tests.benchmarks.run import alternate
from tests.benchmarks.sides import nomad, ours
from tests.benchmarks.table import Figure, at_least, at_most

CORES, MIB = 1, 64
"""What each task asks for."""
_ROOM = 200


def measure(run):
    rounds, many, singles = run.size((3, 100, 5), quick=(2, 10, 3))
    with (
        ours.running(run.root, "--cpu", _ROOM * CORES, "--memory", f"{_ROOM * MIB}MiB", size=1) as us,
        nomad.running(_ROOM * CORES, _ROOM * MIB) as peer,
    ):
        doors = us.doors[0], peer
        one = alternate(rounds, lambda door: load.apart(time_jobs, door, singles, 1), *doors)
        batch = alternate(rounds, lambda door: many / load.apart(time_jobs, door, 1, many)[0], *doors)
    yield Figure(f"tasks/s, a job of {many}", batch[0], "Nomad", batch[1], at_least(15))
    our_ms, their_ms = ([1000 * seconds for times in side for seconds in times] for side in one)
    yield Figure("ms for a job of one", our_ms, "Nomad", their_ms, at_most(0.25))
    yield Figure("beside Nomad's fastest", our_ms, "Nomad", [min(their_ms)])


async def time_jobs(door, jobs, count):
    """The seconds that each job of `count` tasks takes, after one task to warm up."""
    program, times = shutil.which("true"), []
    async with door.open() as client:
        for size in (1, *[count] * jobs):
            await asyncio.sleep(random.random() if times else 0)
            name, began = f"job-{time.time_ns()}", time.perf_counter()
            await client.run_job(name, program, size, CORES, MIB)
            times.append(time.perf_counter() - began)
            assert await client.successes(name) == size
    return times[1:]

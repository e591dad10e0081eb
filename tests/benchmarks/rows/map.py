"""A trivial function over many inputs, through `cluster.map` and through Dask's `Client.map`, on the same cores.

Dask's `map` makes a task for each input, and ours one for each chunk. So Dask's bag, with as many chunks, is timed too.
Each side has a worker process or a task for each core, is warmed up first, and is timed until the caller has the list.
"""

import os
import time

from tests.benchmarks.run import alternate
from tests.benchmarks.table import Figure, at_least
from tests.system.harness import Cluster


def measure(run):
    import dask.bag
    from distributed import Client, LocalCluster

    rounds, count = run.size((1, 100_000), quick=(1, 1000))
    cores = len(os.sched_getaffinity(0))
    add_one = lambda number: number + 1  # noqa: E731 - a lambda is sent by value on both sides
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(run.root)}
    with (
        Cluster(run.root / "raftctl") as cluster,
        cluster.add("--cpu", cores).connect() as us,
        LocalCluster(n_workers=cores, threads_per_worker=1, scheduler_kwargs=_SCHEDULER, **local) as workers,
        Client(workers) as peer,
    ):
        sides = (
            lambda inputs: list(us.map(add_one, inputs, progress=False)),
            lambda inputs: dask.bag.from_sequence(inputs, npartitions=8 * cores).map(add_one).compute(scheduler=peer),
            lambda inputs: peer.gather(peer.map(add_one, inputs, pure=False)),
        )

        def rate(side):
            side(range(10))  # This also waits until Dask has forgotten the last round's tasks.
            began = time.perf_counter()
            results = side(range(count))
            elapsed = time.perf_counter() - began
            assert results == list(range(1, count + 1))
            return count / elapsed

        ours, bag, futures = alternate(rounds, rate, *sides)
    yield Figure(f"inputs/s, {count:,} inputs", ours, "Dask's map", futures, at_least(10))
    yield Figure("beside Dask's own chunking", ours, "Dask's bag", bag)


_SCHEDULER = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}

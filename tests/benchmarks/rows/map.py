"""A trivial function over many inputs, through `cluster.map` and through Dask's `Client.map`, on the same cores.

Dask's `map` makes a task for each input, and ours one for each chunk. So Dask's bag, with as many chunks, is timed too.
Each side has a worker process or a task for each core, is warmed up first, and is timed until the caller has the list.

Dask's `map` would take minutes over all of the inputs. It is given a time limit, and if it passes that, it is credited
with having finished then. It also runs to its end over a tenth of the inputs.
"""

import os
import time

from tests.benchmarks.run import alternate
from tests.benchmarks.table import Figure, at_least
from tests.system.harness import Cluster

_LIMIT = 40.0


def measure(run):
    import dask.bag
    from distributed import Client, LocalCluster, wait

    rounds, count = run.size((3, 100_000), quick=(1, 1000))
    cores = len(os.sched_getaffinity(0))
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(run.root)}
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        Cluster(run.root / "raftctl") as cluster,
        cluster.add("--cpu", cores).connect() as us,
        LocalCluster(n_workers=cores, threads_per_worker=1, scheduler_kwargs=scheduler, **local) as workers,
        Client(workers) as peer,
    ):

        def ours(function, inputs):
            return list(us.map(function, inputs, progress=False))

        def bag(function, inputs):
            return dask.bag.from_sequence(inputs, npartitions=8 * cores).map(function).compute(scheduler=peer)

        def futures(function, inputs):
            return peer.gather(peer.map(function, inputs, pure=False))

        def limited_futures(function, inputs):
            deadline = time.monotonic() + _LIMIT
            wait(submitted := peer.map(function, inputs, pure=False), timeout=max(0.1, deadline - time.monotonic()))
            return peer.gather(submitted)

        our_rates, bag_rates = alternate(rounds, lambda side: _rate(side, count), ours, bag)
        yield Figure(f"inputs/s, {count:,} inputs", our_rates, "Dask's bag", bag_rates)
        few = count // 10
        yield Figure(f"inputs/s, {few:,} inputs", [_rate(ours, few)], "Dask's map", [_rate(futures, few)])
        try:
            name, rate = "Dask's map", _rate(limited_futures, count)
        except TimeoutError:
            name, rate = f"Dask's map, unfinished after {_LIMIT:g} s: under", count / _LIMIT
        yield Figure(f"inputs/s, {count:,} inputs", our_rates, name, [rate], at_least(10))


def _rate(side, count):
    side(lambda number: number + 1, range(10))  # This also waits until Dask has forgotten its earlier tasks.
    began = time.perf_counter()
    results = side(lambda number: number + 1, range(count))
    elapsed = time.perf_counter() - began
    assert results == list(range(1, count + 1))
    return count / elapsed

"""What the costliest of three managers takes while idle."""

import time

import psutil

from tests.benchmarks.sides import ours
from tests.benchmarks.table import Figure, at_most


def measure(run):
    seconds = run.size(20, quick=3)
    with ours.running(run.root) as us:
        daemons = [psutil.Process(node.pid) for node in us.members]
        time.sleep(seconds / 4)
        for daemon in daemons:
            daemon.cpu_percent()
        time.sleep(seconds)
        yield Figure("% of a core, idle", [max(daemon.cpu_percent() for daemon in daemons)], goal=at_most(1))
        yield Figure("MiB resident, idle", [max(map(resident, daemons))], goal=at_most(60))
        yield Figure("MiB of its spawner", [max(sum(map(resident, daemon.children())) for daemon in daemons)])


def resident(process):
    return process.memory_info().rss / 2**20

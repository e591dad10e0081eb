"""How soon a restarted node has adopted its running tasks, and what their supervisors cost meanwhile."""

import subprocess
import time

import psutil

from tests.benchmarks.table import Figure, at_most
from tests.system.harness import TIMEOUT, Cluster
from tests.system.runner.helpers import started, submit


def measure(run):
    count, rounds = run.size((200, 5), quick=(20, 2))
    with Cluster(run.root) as cluster:
        node = cluster.add("--cpu", count)
        with node.connect() as client:
            tasks = started(client.jobs, submit(client.jobs, ["sleep", "3600"], completions=count), count)
        times, work = zip(*(_restart(node, count) for _ in range(rounds)), strict=True)
        private = [psutil.Process(task.pid).parent().memory_full_info().uss / 2**20 for task in tasks]
    yield Figure(f"s from a start to {count} tasks adopted", times, goal=at_most(2))
    yield Figure("s of the daemon's CPU until then", work)
    yield Figure("MiB private to the largest supervisor", [max(private)], goal=at_most(3))


def _restart(node, count):
    """The daemon counts a task as running only once its supervisor has proved itself."""
    node.kill()
    began = time.perf_counter()
    node.pid = node.spawn("start", "--foreground", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid
    while not (status := node.status()) or all(check.detail != f"{count} running" for check in status.checks):
        assert time.perf_counter() - began < TIMEOUT, status
        time.sleep(0.01)
    return time.perf_counter() - began, sum(psutil.Process(node.pid).cpu_times()[:2])

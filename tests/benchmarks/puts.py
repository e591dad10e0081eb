"""The latency of one writer's `kv.put` through each manager, beside the fsync that it must wait for."""

import contextlib
import os
from functools import partial

from tests.benchmarks.timing import compare

VALUE = bytes(256)


def report(cluster, rounds=1000):
    leader = cluster.leader()
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(cluster.root / "baseline", "ab", buffering=0))

        def append_and_sync():
            file.write(VALUE)
            os.fsync(file.fileno())

        puts = {}
        for node in cluster.nodes:
            name = f"through {node.name} ({'leader' if node is leader else 'follower'})"
            puts[name] = partial(stack.enter_context(node.connect()).kv.put, node.name, VALUE)
        compare(f"kv.put of {len(VALUE)} bytes", ("bare append and fsync", append_and_sync), puts, rounds)

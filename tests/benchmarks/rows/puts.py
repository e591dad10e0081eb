"""256-byte puts from 256 concurrent writers, spread over three members."""

from tests.benchmarks import load
from tests.benchmarks.run import alternate
from tests.benchmarks.sides import etcd, ours
from tests.benchmarks.table import Figure, at_least

WRITERS = 256


def measure(run):
    rounds, seconds = run.size((3, 8), quick=(2, 1))  # Long enough that the managers write snapshots meanwhile.

    def once(doors):
        return load.apart(load.write, doors, WRITERS, seconds)

    with ours.running(run.root) as us, etcd.running(run.root) as peer:
        tls, theirs, unix = alternate(rounds, once, us.doors, peer.doors, us.sockets)
    yield Figure(f"puts/s, {WRITERS} writers", tls, "aetcd", theirs, at_least(5))
    yield Figure("the same by Unix socket", unix, "aetcd", theirs)

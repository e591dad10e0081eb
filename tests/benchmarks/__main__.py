"""`make bench`. Data goes under TMPDIR, so point that at the disk to measure."""

import os
import platform
import tempfile
from pathlib import Path

from tests.benchmarks import adoption, idle, puts, supervisors
from tests.system.harness import Cluster


def main():
    with tempfile.TemporaryDirectory(prefix="raftctl-bench-") as scratch:
        root = Path(scratch)
        cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
        print(f"Python {platform.python_version()}, {cores} cores, load {load:.1f}, data in {root.parent}")
        with Cluster(root / "cluster") as cluster:
            cluster.form(3)
            idle.report(cluster)
            puts.report(cluster)
        supervisors.report(root)
        adoption.report(root)


if __name__ == "__main__":
    main()

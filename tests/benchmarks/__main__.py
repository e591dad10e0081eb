"""`make bench`: raftctl beside etcd, Nomad and Dask. Data goes under TMPDIR, so point that at the disk to measure."""

import argparse
import importlib
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.benchmarks import machine, table
from tests.benchmarks.run import Run

ROWS = (
    "puts",
    "checkperf",
    "latency",
    "etcd-api",
    "history",
    "encryption",
    "gets",
    "watches",
    "watch_costs",
    "lock",
    "failover",
    "elections",
    "tasks",
    "each",
    "map",
    "placement",
    "commands",
    "pipeline",
    "links",
    "keys",
    "cli",
    "idle",
    "dashboards",
    "growth",
    "supervisors",
    "adoption",
)
_QUICK = "QUICK: durations and sizes are cut down, so these figures prove no goal."


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"some of: {' '.join(ROWS)}")
    parser.add_argument("--quick", action="store_true", help="cut down durations and sizes")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"no row is called {unknown[0]}. There are: {' '.join(ROWS)}")
    sys.stdout.reconfigure(line_buffering=True)
    if options.quick:
        print(_QUICK)

    load_before = os.getloadavg()[0]
    results = {name: _measure(name, options.quick) for name in options.rows or ROWS}

    print(f"\n{table.render(results)}\n\n{table.LEGEND}\n\n{machine.describe(load_before)}")
    if options.quick:
        print(_QUICK)
    return any(figures is None for figures in results.values())


def import_row(name):
    return importlib.import_module(f"tests.benchmarks.rows.{name.replace('-', '_')}")


def _measure(name, quick):
    """A row's figures, or None if it broke. That does not cost the run its other rows."""
    row, began = import_row(name), time.monotonic()
    print(f"\n{name}: {row.__doc__.splitlines()[0]}")
    try:
        with tempfile.TemporaryDirectory(prefix="raftctl-bench-") as scratch:
            figures = list(row.measure(Run(Path(scratch), quick)))
    except Exception:
        traceback.print_exc()
        return None
    print(f"{table.render({name: figures})}\nIt took {time.monotonic() - began:.0f} s.")
    return figures


if __name__ == "__main__":
    sys.exit(main())

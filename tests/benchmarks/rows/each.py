"""One `echo` for each line of a file, from the command line, with the output in order, against GNU parallel.

Both sides have their default settings, so each runs as many commands at once as the machine has cores. Both are timed
as a whole process, and both record how each command ended.
"""

import shutil
import subprocess
import time

from tests.benchmarks.run import alternate
from tests.benchmarks.sides import ours
from tests.benchmarks.sides.etcd import install_packages
from tests.benchmarks.table import Figure, at_least


def measure(run):
    if not shutil.which("parallel"):
        install_packages("parallel")
    rounds, count = run.size((5, 1000), quick=(2, 100))
    (items := run.root / "items").write_text("".join(f"item-{number}\n" for number in range(count)))
    parallel = ["parallel", "--keep-order", "--joblog", run.root / "joblog", "--arg-file", items, "echo", "{}"]
    with ours.running(run.root, size=1) as us:
        raftctl = us.members[0].command("run", "--each", items, "--", "echo", "{}")
        rates = alternate(rounds, lambda command: count / time_echoes(command, items), raftctl, parallel)
    yield Figure(f"`echo`s/s, {count:,} in order", rates[0], "GNU parallel", rates[1], at_least(1))


def time_echoes(command, items):
    """The seconds that a command takes to print the file `items`."""
    began = time.perf_counter()
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - began
    assert (done.returncode, done.stdout) == (0, items.read_text()), done.stderr
    return seconds

"""How long each built-in command and query holds up a manager, at the largest input and state that the limits allow."""

import gc
import time
from statistics import median

from tests.benchmarks.table import Figure, at_most
from tests.statemachine.model.worst_cases.base import CASES, small

_SHOWN = 12


def measure(run):
    cases = [case for case in CASES if not run.is_quick or case.state is small]
    rounds = run.size(3, quick=1)
    times = [(case.name, [_longest_step(case) for _ in range(rounds)]) for case in cases]
    for name, samples in sorted(times, key=lambda each: -median(each[1]))[:_SHOWN]:
        yield Figure(f"ms of CPU, {name}", samples, goal=at_most(20))


def _longest_step(case):
    with case.prepared() as (world, arguments):
        gc.collect()
        longest, last = 0, time.process_time()
        for _ in case.run(world, arguments):
            longest, last = max(longest, time.process_time() - last), time.process_time()
    return longest * 1000

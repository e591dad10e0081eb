"""Placing one large job, through the real planner hook and commands, in one process with no network and no log.

Each runner has room for 100 tasks. The clock runs from the submission until the last task has its node.
"""

import sys
import time

from raftctl.daemon import event_loop
from statemachine.model.cluster import nodes
from tests.benchmarks import load
from tests.benchmarks.run import alternate
from tests.benchmarks.table import Figure, at_least, at_most
from tests.statemachine.model.world import World

TASKS_OF_A_RUNNER = 100


def measure(run):
    rounds, runners = run.size((3, 1000), quick=(2, 100))
    large, small = alternate(rounds, lambda size: load.apart(time_placing, size), runners, runners // 10)
    tasks = runners * TASKS_OF_A_RUNNER
    rates = [tasks / seconds for seconds in large]
    yield Figure(f"placements/s, {tasks:,} on {runners:,} runners", rates, goal=at_least(5000))
    yield Figure("s to place them", large, "a tenth", small, at_most(12))


def time_placing(runners):
    tasks, times = runners * TASKS_OF_A_RUNNER, []

    async def place():
        sys.set_asyncgen_hooks(None, None)  # The world steps its hooks itself, so the loop must not close them.
        world = World()
        world.call(nodes.cordon, "a", True)
        for number in range(runners):
            world.join(f"r{number}", nodes.RUNNER, cores=TASKS_OF_A_RUNNER // 10)
        world.settle()
        began = time.perf_counter()
        world.start(slots=tasks, concurrency=tasks)
        times.append(time.perf_counter() - began)
        assert len(world.running()) == tasks
        assert all(world.node(f"r{number}").tasks == TASKS_OF_A_RUNNER for number in range(runners))

    event_loop.run(place())  # It collects garbage as a manager does.
    return times[0]

"""What a supervisor adds to a task. The budget for starting one is 10 ms, and this times its whole life."""

import asyncio
import contextlib
import itertools
import subprocess
import time

from raftctl.runner.spawner import Spawner, inherited_environment
from raftctl.runner.task import TaskRunner
from raftctl.runner.task_directory import Launch, TaskDirectory
from statemachine.model.jobs.tasks import Task, TaskState
from tests.benchmarks.run import alternate
from tests.benchmarks.table import Figure

_WARM_UP = 20


class TrueLauncher:
    async def prepare(self, task, directory):
        directory.clear_work()
        directory.write_launch(Launch(task.id, ["true"], inherited_environment()))


def measure(run):
    ids = map(str, itertools.count())
    with contextlib.closing(Spawner()) as spawner, asyncio.Runner() as loop:

        def supervised():
            task = Task(next(ids), "bench", 1, 0, state=TaskState.ASSIGNED)
            attempt = TaskRunner(TaskDirectory(run.root / task.id), TrueLauncher().prepare, spawner, lambda _: None)
            attempt.assign(task)
            ending = loop.run(attempt.run())
            assert ending.state is TaskState.SUCCEEDED, ending

        def bare():
            subprocess.run(["true"], check=True)

        ours, theirs = alternate(_WARM_UP + run.size(300, quick=30), _milliseconds, supervised, bare)
    yield Figure("ms for `true`, with a durable result", ours[_WARM_UP:], "subprocess", theirs[_WARM_UP:])


def _milliseconds(work):
    began = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - began)

"""Versions of a slot's result: a slot that runs again within one run of its job may give different files.

A node reports a fingerprint of each result's files. If a result takes the place of one with another fingerprint, its
task is given a new token as its `version`. A slot's first result has version 0. When the gate releases a task, it
stores the highest version that it has checked, as `inputs_version`, and the task is never offered a higher one. So a
task that has started read a replaced result exactly if one of its inputs now has a version above its `inputs_version`.
"""

from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from statemachine.kernel import Transaction, View
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.jobs.tasks import Task, TaskState

_ATTEMPTS_SEARCHED = 16


def replacing(tx: Transaction, task: Task, earlier: Task | None) -> Task:
    """Return a task with the version that it has in place of `earlier`. Files that are unknown count as different."""
    if earlier and task.fingerprint and task.fingerprint == earlier.fingerprint:
        return replace(task, version=earlier.version)
    return replace(task, version=tx.next_token())


def ending_slot(tx: Transaction, task: Task) -> Task:
    """Return a task that has ended its slot, with its version. In a partial rerun it may replace a missing result."""
    iteration = tx.get(jobs.iterations, (task.job, task.iteration))
    if task.state is not TaskState.SUCCEEDED or iteration is None or iteration.continues is None:
        return task
    before = islice(tx.find(tasks.by_slot, task.job, task.iteration - 1, task.slot), _ATTEMPTS_SEARCHED)
    return replacing(tx, task, next((each for _, each in before if each.ordinal is not None), None))


def changed(view: View, job: str) -> Iterator[Task]:
    """Yield the tasks of a job whose results have a version above 0, the highest first."""
    return (task for _, task in view.find(tasks.by_version, job))

"""Finds the jobs that hold work made from a result which has since been replaced by different files.

Such a job is *outdated*. While a consumer, a job that it derives from, or another consumer of the same results is
outdated, the gate releases none of the consumer's tasks. It restarts the outdated jobs (`restarts.py`), or else fails
the tasks. Tasks are read here only if a result has changed, and `versions.py` says how that is known.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from statemachine.kernel import Steps, View
from statemachine.model.inputs import results, sources, versions
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.jobs.records import Iteration, JobRecord, Source
from statemachine.model.jobs.tasks import Task, TaskState


class Outdated(NamedTuple):
    """An iteration with a task that read an earlier version of the result of `change`."""

    reader: Source
    change: Task
    is_certain: bool
    """False while that task is being replaced by a recomputation, or may yet be given back before it starts."""


class Lineage(NamedTuple):
    """The iterations that a consumer derives from, and the highest version among their jobs' results."""

    ancestors: tuple[Source, ...]
    version: int


def trace(view: View, consumer: Iteration) -> Steps[Lineage]:
    """Return a consumer's lineage. As in `sources.find_mixed_runs`, it ends at a job with its own schedule."""
    ancestors, pending, version = dict[Source, None](), deque(consumer.sources), 0
    while pending:
        if (source := pending.popleft()) not in ancestors and (job := results.producer_of(view, source)):
            ancestors[source] = None
            version = max(version, next((task.version for task in versions.changed(view, source.job)), 0))
            if not job.is_scheduled and (made := view.get(jobs.iterations, (source.job, source.iteration))):
                pending.extend(made.sources)
        yield
    return Lineage(tuple(ancestors), version)


def find_outdated(view: View, consumer: JobRecord, lineage: Lineage) -> Steps[list[Outdated]]:
    """Return the outdated iterations that keep a consumer's tasks from being released."""
    found = []
    for source in lineage.ancestors:
        changes: dict[int, Task] = {}
        for task in versions.changed(view, source.job):
            if results.belongs_to(task, source.iteration):
                changes.setdefault(task.slot, task)
            yield
        if changes:
            others = (sources.as_source(view, job) for job in (consumer, *sources.followers(view, source.job)))
            upstream = (each for each in lineage.ancestors if not jobs.resolve(view, each.job).is_scheduled)
            for reader, is_ancestor in (dict.fromkeys(others, False) | dict.fromkeys(upstream, True)).items():
                if outdated := (yield from _examine(view, reader, source, changes, is_ancestor)):
                    found.append(outdated)
                yield
    return found


def _examine(
    view: View, reader: Source, source: Source, changes: dict[int, Task], is_ancestor: bool
) -> Steps[Outdated | None]:
    """Return how one iteration is outdated by these changed results of `source`, if it is.

    A result that is being recomputed matters only to the jobs after it. Two recomputations that waited for each other
    would never start.
    """
    iteration = view.get(jobs.iterations, (reader.job, reader.iteration))
    bound = sources.source_of(iteration, source.job) if iteration else None
    if bound is None or not bound.is_same_run(source):
        return None
    doubt = None
    for slot, change in _slots_reading(view, reader, source.job, changes):
        # A reader that is bound to the iteration before a partial rerun has never been offered the new result.
        offered = change if bound.iteration >= source.iteration else results.find(view, bound, change.slot)
        version = change.version if offered and offered.version == change.version else float("inf")
        attempts = (task for _, task in view.find(tasks.by_slot, reader.job, reader.iteration, slot))
        live = next((task for task in attempts if not task.state.is_final), None)
        if (result := results.find(view, reader, slot)) and result.inputs_version < version:
            if live is None:
                return Outdated(reader, change, True)
            if is_ancestor:
                doubt = Outdated(reader, change, False)
        if live and live.node and live.inputs_version < version:
            if live.state is TaskState.RUNNING:
                return Outdated(reader, change, True)
            doubt = Outdated(reader, change, False)
        yield
    return doubt


def _slots_reading(view: View, reader: Source, producer: str, changes: dict[int, Task]) -> Iterator[tuple[int, Task]]:
    """Yield each slot of `reader` that takes a changed result, with the latest of those that it takes.

    An archived spec has no `inputs`, so each of its slots is taken to have read everything.
    """
    spec = view.get(jobs.specs, (reader.job, reader.iteration))
    if spec and {each.is_same_slot for each in spec.inputs if each.job == producer} == {True}:
        return iter(changes.items())
    latest = max(changes.values(), key=lambda task: task.version)
    return ((slot, latest) for slot in range(reader.slots))

"""Jobs and tasks as users see them. The fields here are the JSON that the command line prints."""

from collections import Counter
from itertools import islice

import msgspec

from statemachine.kernel.app import App
from statemachine.kernel.views import View, is_full
from statemachine.model import jobs, nodes, tasks
from statemachine.model.jobs import JobRecord, JobState
from statemachine.model.placement import refusal
from statemachine.model.tasks import Task, TaskState

app = App("raftctl.listings")

PAGE = 500


class JobInfo(msgspec.Struct, frozen=True):
    """A job's current iteration. The counts are slots."""

    id: str
    name: str
    kind: str
    state: JobState
    iteration: int
    slots: int
    completed: int
    failed: int
    running: int
    pending: int
    reason: str | None


class TaskInfo(msgspec.Struct, frozen=True):
    id: str
    job: str
    iteration: int
    slot: int
    attempt: int
    node: str | None
    state: TaskState
    exit_code: int | None
    pid: int | None
    reason: str | None


def summarise(job: JobRecord, why_waiting: str | None = None) -> JobInfo:
    pending = 0 if job.state.is_final else max(0, job.slots - job.ended - job.running)
    reasons = {
        JobState.FAILED: f"{job.failed} of {job.slots} slots failed",
        JobState.STOPPED: f"stopped after {job.completed} of {job.slots} slots",
    }
    counts = job.slots, job.completed, job.failed, job.running, pending
    return JobInfo(job.id, job.name, "batch", job.state, job.iteration, *counts, reasons.get(job.state, why_waiting))


@app.query
def inspect_job(view: View, reference: str) -> JobInfo:
    job = jobs.resolve(view, reference)
    return summarise(job, _why_waiting(view, job))


@app.query
def job_page(view: View, after: str) -> list[JobInfo]:
    return [inspect_job(view, name) for name, _ in islice(view.items(jobs.jobs, after + "\0"), PAGE)]


@app.query
def task_page(view: View, job: str | None, after: TaskInfo | None) -> list[TaskInfo]:
    """Tasks in slot order: those of one job's current iteration, or all."""
    prefix: tuple[object, ...] = ()
    if job is not None:
        record = jobs.resolve(view, job)
        prefix = record.name, record.iteration
    start = (after.job, after.iteration, after.slot, after.attempt + 1) if after else ()
    rows = view.find(tasks.by_slot, *prefix, start=start[len(prefix) :])
    return [describe(view, task) for _, task in islice(rows, PAGE)]


@app.query
def ended_page(view: View, job: str, iteration: int, start: int) -> list[TaskInfo]:
    """Each ended slot's last attempt, in the order of ending."""
    jobs.spec_of(view, job, iteration)
    rows = view.find(tasks.by_ordinal, job, iteration, start=(start,))
    return [describe(view, task) for _, task in islice(rows, PAGE)]


@app.query
def live_tasks(view: View, job: str) -> list[TaskInfo]:
    """Some of those that are placed, and have neither ended nor been told to stop."""
    rows = view.find(tasks.unstopped, jobs.resolve(view, job).name)
    return [describe(view, task) for task in islice((task for _, task in rows if task.node), PAGE)]


def describe(view: View, task: Task) -> TaskInfo:
    node = task.node and nodes.name_of(view, task.node)
    place = task.job, task.iteration, task.slot, task.attempt
    return TaskInfo(task.id, *place, node, task.state, task.exit_code, task.pid, task.reason)


def _why_waiting(view: View, job: JobRecord) -> str | None:
    if job.state.is_final:
        return None
    if not job.queued:
        held_back = job.begun < job.slots and is_full(view)
        return "the cluster's state has reached its quota. Remove jobs or keys" if held_back else None
    spec = jobs.spec_of(view, job.name, job.iteration)
    refusals = Counter(refusal(node, spec) for node in view.values(nodes.nodes))
    if None in refusals:
        return None
    counts = (f"{count} {'is' if count == 1 else 'are'} {why}" for why, count in refusals.most_common())
    return f"no node can take a task: {'; '.join(counts)}"

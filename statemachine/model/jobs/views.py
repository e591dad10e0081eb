"""Jobs and tasks as users see them. The fields here are the JSON that the command line prints."""

from datetime import UTC, datetime
from itertools import islice

import msgspec

from statemachine.kernel.app import App
from statemachine.kernel.errors import NotFound
from statemachine.kernel.public import public
from statemachine.kernel.steps import Steps, collect
from statemachine.kernel.views import View
from statemachine.model.cluster import nodes
from statemachine.model.jobs import records as jobs, schedules, tasks, why as jobs_why
from statemachine.model.jobs.records import JobRecord, JobState, Phase
from statemachine.model.jobs.tasks import Task, TaskState
from statemachine.model.reasons import Reason
from statemachine.model.services import reconciler as services
from statemachine.model.texts import quoted

app = App("raftctl.listings")
stories_app = App("raftctl.stories")

PAGE = 500


@public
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
    next_run_at: datetime | None = None
    """For a job with a schedule."""
    healthy: int | None = None
    """This and the next two are for a service."""
    rollout: Phase | None = None
    rolled_back: bool | None = None


@public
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
    healthy: bool | None
    """For a service's running task."""
    ip: str | None
    """Of a container."""


@public
class Why(msgspec.Struct, frozen=True):
    name: str
    state: JobState
    reasons: list[str]
    warning: str | None
    """Set if no node could ever take one of its tasks."""
    failed_task: str | None
    last_output: str | None = None
    """The end of what that task wrote."""
    details: list[Reason] = []
    """Each of `reasons`, in the same order, with a stable `code` beside its `message`."""

    def __post_init__(self) -> None:
        """A gateway of release 0.1 sends no `details`, so each of its reasons gets the code `unknown`."""
        self.details.extend(Reason("unknown", message) for message in self.reasons[len(self.details) :])


def summarise(job: JobRecord, why_waiting: str | None = None, next_run_at: datetime | None = None) -> JobInfo:
    pending = 0 if job.state.is_final else max(0, job.slots - job.ended - job.running)
    counts = job.slots, job.completed, job.failed, job.running, pending
    reason = outcome.message if (outcome := jobs_why.outcome(job)) else why_waiting
    if rollout := job.rollout:
        state = rollout.healthy, rollout.phase, rollout.rolled_back is not None
        return JobInfo(job.id, job.name, "service", job.state, job.iteration, *counts, reason, None, *state)
    return JobInfo(job.id, job.name, "batch", job.state, job.iteration, *counts, reason, next_run_at)


@app.query(name="inspect_job", role="reader")
def inspect_job(view: View, reference: str) -> JobInfo:
    return _inspect(view, jobs.resolve(view, reference), {})


def _inspect(view: View, job: JobRecord, known: dict[object, Reason | None]) -> JobInfo:
    schedule = view.get(schedules.schedule_states, job.name)
    due = schedule.due if schedule else None
    next_run_at = datetime.fromtimestamp(due.at, UTC) if due and due.at else None
    why_waiting = next((reason.message for reason in jobs_why.obstacles(view, job, known)), None)
    return summarise(job, why_waiting or (services.first_error(view, job) if job.rollout else None), next_run_at)


@app.query(name="why", role="reader")
def why(view: View, reference: str) -> Why:
    job = jobs.resolve(view, reference)
    misfit = None if job.state.is_final else jobs_why.never_fits(view, jobs.current_spec(view, job))
    failed, details = jobs_why.last_failure(view, job), list(jobs_why.all_reasons(view, job))
    warning, messages = misfit.message if misfit else None, [reason.message for reason in details]
    return Why(job.name, job.state, messages, warning, failed.id if failed else None, details=details)


@app.query(name="outputs_of", role="reader")
def outputs_of(view: View, reference: str) -> tuple[str, ...]:
    return jobs.current_spec(view, jobs.resolve(view, reference)).outputs


@app.long_query(name="job_page", role="reader")
def job_page(view: View, after: str) -> Steps[list[JobInfo]]:
    page = islice(view.items(jobs.jobs, after + "\0"), PAGE)
    known: dict[object, Reason | None] = {}
    return (yield from collect(_inspect(view, job, known) for _, job in page))


@app.query(name="task_page", role="reader")
def task_page(view: View, job: str | None, after: TaskInfo | None) -> list[TaskInfo]:
    """Tasks in slot order: those of one job, or all."""
    prefix: tuple[object, ...] = ()
    if job is not None:
        record = jobs.resolve(view, job)
        prefix = _shown(record)
    last = view.get(tasks.tasks, after.id) if after else None
    start = (after.job, (last or after).iteration, after.slot, after.attempt + 1) if after else ()
    rows = view.find(tasks.by_slot, *prefix, start=start[len(prefix) :])
    return [describe(view, task) for _, task in islice(rows, PAGE)]


@app.query(name="ended_page", role="reader")
def ended_page(view: View, job: str, iteration: int, start: int) -> list[TaskInfo]:
    """Each ended slot's last attempt, in the order of ending."""
    jobs.spec_of(view, job, iteration)
    rows = view.find(tasks.by_ordinal, job, iteration, start=(start,))
    return [describe(view, task) for _, task in islice(rows, PAGE)]


@app.query(name="live_tasks", role="reader")
def live_tasks(view: View, job: str) -> list[TaskInfo]:
    """Some of those that are placed, and have neither ended nor been told to stop."""
    record = jobs.resolve(view, job)
    rows = view.find(tasks.unstopped, *_shown(record))
    return [describe(view, task) for task in islice((task for _, task in rows if task.node), PAGE)]


def describe(view: View, task: Task) -> TaskInfo:
    node = task.node and nodes.name_of(view, task.node)
    healthy = task.is_serving if task.template and task.state is TaskState.RUNNING else None
    place = task.job, task.ran_in or task.iteration, task.slot, task.attempt
    return TaskInfo(task.id, *place, node, task.state, task.exit_code, task.pid, task.reason, healthy, task.ip)


def _shown(job: JobRecord) -> tuple[object, ...]:
    """A service's tasks outlive their iterations."""
    return (job.name,) if job.rollout else (job.name, job.iteration)


class Story(msgspec.Struct, frozen=True):
    task: TaskInfo
    command: list[str]
    steps: list[tuple[float, str]]


class TaskLocation(msgspec.Struct, frozen=True):
    task: str
    is_live: bool
    node: str | None
    node_name: str
    node_state: str | None
    """None if the node has been removed."""


@stories_app.query(name="story", role="reader")
def story(view: View, reference: str) -> Story:
    task = tasks.resolve(view, reference)
    info, spec = describe(view, task), jobs.spec_of(view, task.job, task.iteration)
    attempts = {each.attempt: each for _, each in view.find(tasks.by_slot, task.job, task.iteration, task.slot)}
    made = f"made for slot {task.slot} of job {task.job}"
    if before := attempts.get(task.attempt - 1):
        made += f", after task {before.id[:8]} ({_ending(before)})"
    steps = [
        (task.created_at, made),
        (task.placed_at, f"placed on {info.node}"),
        (task.started_at, f"started, as process {task.pid}" if task.pid else None),
        (task.stop_asked_at, "told to stop"),
        (task.ended_at, _ending(task)),
        *((task.ended_at, note) for note in task.notes),
    ]
    if after := attempts.get(task.attempt + 1):
        steps.append((after.created_at, f"replaced by task {after.id[:8]}"))
    command = spec.arguments(spec.item(view, task.slot))
    return Story(info, command, [(time, words) for time, words in steps if time is not None and words])


@stories_app.query(name="whereabouts", role="reader")
def task_location(view: View, reference: str, sidecar: str | None) -> TaskLocation:
    task = tasks.resolve(view, reference)
    if sidecar and all(each.name != sidecar for each in jobs.spec_of(view, task.job, task.iteration).sidecars):
        raise NotFound(f"job {task.job} has no sidecar called {quoted(sidecar)}")
    node = view.get(nodes.nodes, task.node or "")
    state = node.state if node and not node.leaving else None
    return TaskLocation(task.id, not task.state.is_final, task.node, nodes.name_of(view, task.node or ""), state)


def _ending(task: Task) -> str:
    return f"{task.state}: {task.reason}" if task.reason and task.reason != task.state else task.state.value

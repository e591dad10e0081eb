"""Jobs: how far each has come, and the spec of each iteration."""

import enum
from functools import cached_property
from itertools import takewhile

import msgspec
from msgspec.structs import replace

from statemachine.kernel import blobs
from statemachine.kernel.app import App
from statemachine.kernel.errors import NotFound
from statemachine.kernel.records import Record
from statemachine.kernel.tables import watchable
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View
from statemachine.model.cluster import record as cluster, upgrades
from statemachine.model.disks import records as disks
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.names import by_id_prefix

app = App("raftctl.jobs")


class JobState(enum.StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"

    @cached_property
    def is_final(self) -> bool:
        return self not in (JobState.PENDING, JobState.RUNNING)


class PartialRerun(Record):
    """Which slots a partial rerun runs again. It keeps the results of the others."""

    failed: bool
    missing: bool


class Phase(enum.StrEnum):
    CONVERGING = "converging"
    STEADY = "steady"
    STALLED = "stalled"
    """It has not come closer for its update's timeout."""


class Rollout(Record):
    """How far a service is from having a healthy task of its present template in each slot."""

    template: str
    """Stands for all of the spec that a running task can't change in, and for the reruns."""
    phase: Phase = Phase.CONVERGING
    deadline: int | None = None
    best: int = 0
    """The most slots that have been done since it was last steady."""
    healthy: int = 0
    """The tasks that are given traffic, of any template."""
    good: tuple[int, str] | None = None
    """The iteration and template with which it was last steady."""
    former: tuple[int, str] | None = None
    """The same, for the template before."""
    rolled_back: str | None = None
    """Why its last update was undone, if it was."""

    @property
    def is_updating(self) -> bool:
        return self.good is not None and self.good[1] != self.template


class JobRecord(Record):
    """The counts are slots of the current iteration."""

    id: str
    name: str
    iteration: int
    slots: int
    submitted_at: float
    state: JobState = JobState.PENDING
    begun: int = 0
    """The next slot to be given a task. They begin in order."""
    queued: int = 0
    delayed: int = 0
    """Those of the queued that are waiting out a back-off."""
    running: int = 0
    completed: int = 0
    failed: int = 0
    stopped: int = 0
    outgoing: int = 0
    """Live tasks of earlier iterations. This one begins when they have ended."""
    oldest_iteration: int = 1
    """The first iteration that has not been removed yet."""
    dismissed: int = 0
    """Tasks stopped or cleared away. So each step of that changes this record, and the planner takes the next."""
    removing: bool = False
    """Its current iteration is to go too, and then this record."""
    partial_rerun: PartialRerun | None = msgspec.field(name="redo", default=None)
    """Set until the results that are kept have been carried over."""
    is_scheduled: bool = False
    asleep: bool = False
    """It waits for its schedule."""
    blocked: bool = False
    """It has not started, because of the jobs that it comes after."""
    passed_over_for: str | None = None
    """The one of those that did not succeed."""
    surveyed: int | None = None
    """For a global job, the cluster's count of node changes when it last had a slot for every node."""
    unfetched: bool = False
    """It has result files, and nobody has fetched them all."""
    warned: bool = False
    rollout: Rollout | None = None
    """For a service. Its `queued` and `running` count tasks, of any iteration."""
    disks: tuple[str, ...] = ()
    """Those of its current spec."""
    over_since: int | None = None
    """By the cluster clock."""

    @property
    def live(self) -> int:
        return self.queued + self.running

    @property
    def ended(self) -> int:
        return self.completed + self.failed + self.stopped

    @property
    def has_overshot(self) -> bool:
        return self.rollout is None and self.ended + self.live > self.slots

    @property
    def has_garbage(self) -> bool:
        return self.removing or (self.rollout is None and self.oldest_iteration < self.iteration)

    @property
    def is_waiting(self) -> bool:
        """Whether it is yet to be let start."""
        return (self.asleep or self.blocked) and not self.state.is_final

    @property
    def is_over(self) -> bool:
        return self.state.is_final and not (self.live or self.outgoing or self.partial_rerun)

    @property
    def is_expendable(self) -> bool:
        return self.is_over and not (self.removing or self.is_scheduled)

    def counting(self, **more: int) -> "JobRecord":
        """With these added to its counts, which stop at zero."""
        return replace(self, **{count: max(0, getattr(self, count) + change) for count, change in more.items()})


class JobCounts(Record):
    unfinished: int = 0
    spare: int = 0
    """Those that could be collected by count."""


jobs = watchable(app.table("jobs", JobRecord), "reader")
by_id = jobs.index("id", lambda job: job.id)
active = jobs.index("active", lambda job: None if job.is_over and not job.has_garbage else True)
by_age = jobs.index("age", lambda job: job.over_since if job.is_expendable else None)
spare = jobs.index("spare", lambda job: job.over_since if _is_spare(job) else None)
by_deadline = jobs.index("deadline", lambda job: job.rollout.deadline if job.rollout else None)
using_disks = jobs.index("using_disks", lambda job: bool(job.disks) or None)
scheduled = jobs.index("scheduled", lambda job: job.is_scheduled or None)
specs = app.table("specs", JobSpec, key=tuple[str, int])
_job_counts = app.table("tally", JobCounts)


@app.query(name="resolve", role="reader")
def resolve(view: View, reference: str) -> JobRecord:
    """The job with this name, or with this unique prefix of an ID."""
    return view.get(jobs, reference) or by_id_prefix(view, by_id, "job", reference)


@app.query(name="spec_of", role="runner")
def spec_of(view: View, job: str, iteration: int) -> JobSpec:
    if (spec := view.get(specs, (job, iteration))) is None:
        raise NotFound(f"iteration {iteration} of job {job} has been removed", code="iteration_removed")
    return spec


def store_spec(tx: Transaction, job: JobRecord, spec: JobSpec) -> None:
    blobs.retain(tx, spec.chunks(), may_defer=upgrades.is_done(tx))
    tx.put(specs, (job.name, job.iteration), spec)


def delete_spec(tx: Transaction, job: str, iteration: int) -> None:
    if spec := tx.delete(specs, (job, iteration)):
        blobs.release(tx, spec.chunks(), may_defer=upgrades.is_done(tx))


def specs_of(view: View, job: str) -> dict[int, JobSpec]:
    """By iteration."""
    rows = takewhile(lambda row: row[0][0] == job, view.items(specs, (job, 0)))
    return {iteration: spec for (_, iteration), spec in rows}


def current_spec(view: View, job: JobRecord) -> JobSpec:
    return spec_of(view, job.name, job.iteration)


def concurrency(view: View, spec: JobSpec) -> int:
    if spec.disks:
        return 1
    if spec.concurrency is not None:
        return spec.concurrency
    return 2**31 if spec.mode == "global" or spec.service else max(1, cluster.get(view).ready_millicores // 1000)


def job_counts(view: View) -> JobCounts:
    return view.get(_job_counts, "") or JobCounts()


def save(tx: Transaction, job: JobRecord) -> JobRecord:
    if job.is_over != (job.over_since is not None):
        job = replace(job, over_since=tx.clock if job.is_over else None)
    if (old := tx.get(jobs, job.name)) != job:
        tx.put(jobs, job.name, job)
        _recount(tx, old, job)
    if job.disks or (old and old.disks):
        is_asking = job.queued > job.delayed and not job.state.is_final
        disks.set_waiting(tx, job.name, job.disks if is_asking else ())
    return job


def delete(tx: Transaction, name: str) -> None:
    _recount(tx, tx.delete(jobs, name), None)


def _is_spare(job: JobRecord | None) -> bool:
    return job is not None and job.is_expendable and not job.unfetched


def _recount(tx: Transaction, old: JobRecord | None, new: JobRecord | None) -> None:
    unfinished = bool(new and not new.is_over) - bool(old and not old.is_over)
    spared = _is_spare(new) - _is_spare(old)
    if unfinished or spared:
        before = job_counts(tx)
        tx.put(_job_counts, "", JobCounts(max(0, before.unfinished + unfinished), max(0, before.spare + spared)))

"""Jobs: how far each has come, and the spec of each iteration."""

import enum

from statemachine.kernel.app import App
from statemachine.kernel.errors import NotFound
from statemachine.kernel.records import Record
from statemachine.kernel.views import View
from statemachine.model.names import by_id_prefix
from statemachine.model.specs import JobSpec

app = App("raftctl.jobs")


class JobState(enum.StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"

    @property
    def is_final(self) -> bool:
        return self not in (JobState.PENDING, JobState.RUNNING)


class JobRecord(Record):
    """The counts are slots of the current iteration."""

    id: str
    name: str
    iteration: int
    slots: int
    submitted_at: float
    state: JobState = JobState.PENDING
    begun: int = 0
    """Slots that have had a task. They begin in order."""
    queued: int = 0
    running: int = 0
    completed: int = 0
    failed: int = 0
    stopped: int = 0
    oldest_iteration: int = 1
    """The first iteration that has not been removed yet."""
    removing: bool = False
    """Its current iteration is to go too, and then this record."""

    @property
    def live(self) -> int:
        return self.queued + self.running

    @property
    def ended(self) -> int:
        return self.completed + self.failed + self.stopped

    @property
    def has_garbage(self) -> bool:
        return self.removing or self.oldest_iteration < self.iteration

    @property
    def is_over(self) -> bool:
        return self.state.is_final and not self.live


jobs = app.table("jobs", JobRecord)
by_id = jobs.index("id", lambda job: job.id)
active = jobs.index("active", lambda job: None if job.is_over and not job.has_garbage else True)
specs = app.table("specs", JobSpec, key=tuple[str, int])


@app.query
def resolve(view: View, reference: str) -> JobRecord:
    """The job with this name, or with this unique prefix of an ID."""
    return view.get(jobs, reference) or by_id_prefix(view, by_id, "job", reference)


@app.query
def spec_of(view: View, job: str, iteration: int) -> JobSpec:
    if (spec := view.get(specs, (job, iteration))) is None:
        raise NotFound(f"iteration {iteration} of job {job} has been removed")
    return spec

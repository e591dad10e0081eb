"""Schedules. The leader works out when each is due, which takes time-zone data. These commands count each time once.

A scheduled job heads a pipeline: itself, and the jobs behind it that have no schedule. They run again together.
"""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from statemachine.kernel.app import App
from statemachine.kernel.errors import TooLarge
from statemachine.kernel.records import Record
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View
from statemachine.model import dependencies, events, iterations, jobs
from statemachine.model.jobs import JobRecord, JobState
from statemachine.model.specs import JobSpec, Schedule

app = App("raftctl.schedules")

MAX_RECURRING = 10_000
"""Nothing collects them, and one command begins all of a pipeline."""
_FATES = {"skip": "skipped", "queue": "queued"}


class Due(Record):
    at: float | None
    """None means never."""
    words: str
    """The time in RFC 3339, or else why there is none."""


class Timetable(Record):
    schedule: Schedule
    since: float
    """When it was set, or last came due."""
    due: Due | None = None
    queued: bool = False
    """A run is waiting for the last to end."""


timetables = app.table("timetables", Timetable)
"""By job."""
by_due = timetables.index("due", lambda timetable: timetable.due.at if timetable.due else 0.0)
queued = timetables.index("queued", lambda timetable: timetable.queued or None)


def set_for(tx: Transaction, spec: JobSpec) -> None:
    if spec.schedule:
        tx.put(timetables, spec.name, Timetable(spec.schedule, tx.now))
    else:
        tx.delete(timetables, spec.name)


@app.command(quota=False)
def set_due(tx: Transaction, name: str, seen: Timetable, due: Due) -> None:
    if tx.get(timetables, name) == seen:
        tx.put(timetables, name, replace(seen, due=due))


@app.command(quota=False)
def fire(tx: Transaction, name: str, seen: Timetable, following: Due) -> None:
    """The time in `seen` has come. However many others have passed since, this is the one run for them all."""
    if tx.get(timetables, name) != seen:
        return
    overlap = seen.schedule.overlap if is_busy(tx, name) else None
    tx.put(timetables, name, Timetable(seen.schedule, tx.now, following, queued=overlap == "queue"))
    if overlap in (None, "replace"):
        _run(tx, name)
    else:
        events.record(tx, "job", name, f"came due while it was running, so the run was {_FATES[overlap]}")


@app.command(quota=False)
def run_queued(tx: Transaction, name: str) -> None:
    if (timetable := tx.get(timetables, name)) and timetable.queued and not is_busy(tx, name):
        tx.put(timetables, name, replace(timetable, queued=False))
        _run(tx, name)


def is_busy(view: View, name: str) -> bool:
    return any(not (job.is_over or job.is_waiting) for job in _pipeline(view, name))


def is_recurring(view: View, name: str) -> bool:
    """Whether it has a schedule, or comes after a job that has."""
    earlier = dependencies.reach([name], lambda each: dependencies.before(view, each))
    return any((job := view.get(jobs.jobs, each)) and job.is_scheduled for each in earlier)


def yet_to_run(view: View) -> Iterator[JobRecord]:
    """The jobs that may start a task without being asked again. Unlike those that have ended, they have limits."""
    yield from (job for _, job in view.find(jobs.active) if not job.is_over)
    yield from (jobs.resolve(view, name) for name in _recurring(view))


def check_limit(view: View) -> None:
    if len(_recurring(view)) > MAX_RECURRING:
        raise TooLarge(f"at most {MAX_RECURRING:,} jobs can have a schedule, or come after one that has. Remove some.")


def _recurring(view: View) -> Collection[str]:
    heads = (name for name, _ in view.find(jobs.scheduled))
    return dependencies.reach(heads, lambda name: (job.name for job in dependencies.behind(view, name)))


def _pipeline(view: View, head: str) -> list[JobRecord]:
    def followers(name: str) -> list[str]:
        return [job.name for job in dependencies.behind(view, name) if not job.is_scheduled]

    return [jobs.resolve(view, name) for name in dependencies.reach([head], followers)]


def _run(tx: Transaction, head: str) -> None:
    pipeline = _pipeline(tx, head)
    for job in pipeline:
        if job.state is JobState.STOPPED or not (job.is_waiting or job.passed_over_for):
            iterations.begin(tx, jobs.current_spec(tx, job), f"the schedule of {head} came due")
        elif job.asleep:
            jobs.save(tx, replace(job, asleep=False))
            events.record(tx, "job", job.name, "came due")
    dependencies.review(tx, [job.name for job in pipeline])

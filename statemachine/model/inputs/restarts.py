"""Restarts: new iterations of the outdated jobs (`lineage.py`) and of the jobs that took their results.

The new iterations belong to the same run, and are bound to the producers' results as those are now.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from statemachine.kernel import App, Steps, Transaction, View
from statemachine.model.inputs import results, sources
from statemachine.model.inputs.lineage import Outdated
from statemachine.model.jobs import change_record, dependencies, iterations, records as jobs
from statemachine.model.jobs.records import JobRecord, JobState
from statemachine.model.jobs.tasks import Task

app = App("raftctl.input_restarts")

MAX_TIMES = 3
"""How often one job is restarted in one run."""
MAX_JOBS = 16
_MAX_INPUTS = 64
"""The most dependencies that the jobs of one restart may have between them, since each is read and pinned."""

Plan = tuple[tuple[str, int], ...]
"""The jobs to restart, each with the number of the iteration that is to be replaced."""


def plan(view: View, consumer: JobRecord, outdated: list[Outdated]) -> Steps[Plan | str]:
    """Return the jobs to restart for a consumer or, if that is not allowed, the reason to fail its tasks with."""
    numbers = {each.reader.job: each.reader.iteration for each in outdated}
    is_operator = bool(jobs.current_spec(view, consumer).operator_role)
    for name in (names := list(numbers)):
        job = jobs.resolve(view, name)
        if refusal := _refusal(view, job, numbers[name], is_operator):
            return _explain(consumer, outdated[0], f"job {name} {refusal}")
        for later in sources.followers(view, name):
            if later.name not in numbers:
                numbers[later.name] = later.iteration
                names.append(later.name)
            yield
        if not _fits(view, names):
            return _explain(consumer, outdated[0], "too many jobs derive from it")
    return tuple(numbers.items())


@app.command(name="restart", quota=False)
def restart(tx: Transaction, planned: Plan, producer: str, slot: int) -> None:
    """Begin the next iteration of all of these jobs, or of none if one has changed since the plan was made."""
    for name, number in planned:
        if (job := tx.get(jobs.jobs, name)) is None or _refusal(tx, job, number, False):
            return
    if change_record.current(tx) or not _fits(tx, names := [name for name, _ in planned]):
        return
    why = f"slot {slot} of job {producer} was run again and gave different files"
    for name in names:
        job = jobs.resolve(tx, name)
        begun = iterations.begin(tx, jobs.current_spec(tx, job), why, jobs.iteration_of(tx, job).trigger)
        jobs.save(tx, replace(begun, restarts=job.restarts + 1))
    dependencies.review(tx, names)


def _refusal(view: View, job: JobRecord, number: int, is_operator: bool) -> str | None:
    """Return why this iteration of a job may not be restarted, or None if it may."""
    if job.iteration != number or job.removing or job.state in (JobState.FAILED, JobState.STOPPED):
        return "has been rerun, edited or stopped since"
    spec, iteration = jobs.current_spec(view, job), jobs.iteration_of(view, job)
    if spec.on_lost == "fail" and (job.ended or job.running):
        return "has `on_lost: fail`"
    if job.restarts >= MAX_TIMES:
        return f"has already been restarted {MAX_TIMES} times"
    if jobs.next_spec(view, job):
        return "has an edit that waits for its next run"
    if is_operator and not spec.operator_role:
        return "is an admin's, which an operator's job does not restart"
    for source in iteration.sources:
        producer = results.producer_of(view, source)
        if producer is None or not sources.as_source(view, producer).is_same_run(source):
            return f"would now read another run of job {source.job}"
    if unmet := dependencies.unmet_upstream(view, job.name):
        return f"would have to wait for job {unmet[0].name}"
    return None


def _fits(view: View, names: Iterable[str]) -> bool:
    """Return whether one command can restart all of these jobs."""
    specs = [jobs.current_spec(view, jobs.resolve(view, name)) for name in names]
    if len(specs) > MAX_JOBS or sum(len(spec.after) for spec in specs) > _MAX_INPUTS:
        return False
    return sum(map(iterations.writes_to_begin, specs)) <= change_record.MAX_WRITES


def describe(change: Task) -> str:
    return f"slot {change.slot} of job {change.job} was run again, and its later attempt gave different files"


def _explain(consumer: JobRecord, outdated: Outdated, refusal: str) -> str:
    then = f", and then `raftctl job rerun {consumer.name}`" if consumer.is_scheduled else ""
    return (
        f"{describe(outdated.change)}. Run `raftctl job rerun --downstream {outdated.change.job}`{then}. "
        f"Job {outdated.reader.job} had read the earlier files, and is not run again by itself because {refusal}"
    )

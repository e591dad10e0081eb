"""The commands that users send for jobs: submit, apply, rerun, roll back, stop and remove."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated

from msgspec.structs import replace

from statemachine.kernel import App, Steps, Transaction, View, costs
from statemachine.kernel.commands import StoredAs
from statemachine.kernel.errors import Conflict, Invalid, NotFound, TooLarge
from statemachine.kernel.steps import finish
from statemachine.model import events
from statemachine.model.cluster import upgrades
from statemachine.model.containers import subnets
from statemachine.model.disks import records as disks
from statemachine.model.jobs import (
    change_record,
    dependencies,
    iterations,
    reconciler,
    records as jobs,
    schedules,
    secrets,
    spec as specs,
)
from statemachine.model.jobs.records import JobRecord, JobState, PartialRerun
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.jobs.tasks import TASKS_PER_STEP
from statemachine.model.services import endpoints, reconciler as services

app = App("raftctl.submissions")

MAX_AT_ONCE = 1000


def _cost_to_submit(spec: JobSpec) -> int:
    if spec.after or spec.schedule or spec.service or spec.mode == "global":
        return costs.HEAVY
    return 300 + 40 * min(max(0, spec.slots), TASKS_PER_STEP) + 10 * len(spec.files)


@costs.estimate(lambda _, call: _cost_to_submit(call.spec))
@app.command(name="submit", role="operator")
def submit(tx: Transaction, spec: JobSpec) -> JobRecord:
    """Start a new job, or a new iteration of a job that has ended, and return its record."""
    change_record.require_none(tx)
    require_ended(tx, spec.name)
    change_record.bounded(tx, check(tx, [spec]))
    define(tx, [spec], "it was submitted")
    change_record.bounded(tx, schedules.check_limit(tx, [spec]))
    return _start(tx, spec.name)


@app.command(name="apply", role="operator")
def apply(tx: Transaction, wanted: tuple[JobSpec, ...]) -> tuple[tuple[str, int], ...]:
    """Create or update all of these jobs, or none. Return the name and the new iteration of each job that changed."""
    change_record.require_none(tx)
    changed = change_record.bounded(tx, differing(tx, wanted))
    change_record.check_writes(tx, (writes_for(tx, spec) for spec in changed))
    change_record.bounded(tx, check(tx, changed))
    for spec in changed:  # First, so that two jobs can swap their ports.
        endpoints.withdraw(tx, spec.name)
    begun = define(tx, changed, "it was applied")
    change_record.bounded(tx, schedules.check_limit(tx, changed))
    dependencies.review(tx, [job.name for job in begun])
    return tuple((job.name, job.iteration) for job in begun)


@app.command(name="rerun", role="operator")
def rerun(tx: Transaction, reference: str, partial: Annotated[PartialRerun | None, StoredAs("redo")]) -> JobRecord:
    """Start a job's next iteration now, and resume its schedule if that was stopped.

    For a service, this replaces its tasks as a rolling update does.
    """
    change_record.require_none(tx)
    if (job := jobs.resolve(tx, reference)).rollout and not job.removing:
        if partial:
            raise Conflict(f"job {job.name} is a service, which restarts what fails by itself")
        finish(check(tx, [jobs.current_spec(tx, job)]))
        return reconciler.advance(tx, services.define(tx, jobs.current_spec(tx, job), "it was rerun", restart=True))
    job = _require_idle(tx, reference)
    spec = jobs.current_spec(tx, job)
    _check_inputs(tx, spec)
    iterations.check_backlog(tx, job.is_over)
    iterations.begin(tx, spec, "it was rerun in part" if partial else "it was rerun", partial_rerun=partial)
    if tx.get(schedules.schedule_states, job.name) is None:
        schedules.set_for(tx, spec)
    return _start(tx, job.name)


@app.command(name="rollback", role="operator", quota=False)
def rollback(tx: Transaction, reference: str) -> JobRecord:
    """Roll a running service back to its last healthy version, or to the one before if it is running that."""
    change_record.require_none(tx)
    job = jobs.resolve(tx, reference)
    if job.rollout is None or job.state.is_final:
        raise Conflict(
            f"job {job.name} cannot be rolled back, because it is {'stopped' if job.rollout else 'a batch job'}"
        )
    job = services.roll_back(tx, job, "an operator asked", is_failure=False)
    finish(check(tx, [jobs.current_spec(tx, job)]))
    return reconciler.advance(tx, job)


@app.command(name="stop", role="operator", quota=False)
def stop(tx: Transaction, reference: str) -> JobRecord:
    """Stop a job and its schedule."""
    change_record.require_none(tx)
    job = jobs.resolve(tx, reference)
    if tx.delete(schedules.schedule_states, job.name):
        events.record(tx, "job", job.name, "has had its schedule stopped")
    job = stop_iteration(tx, job)
    dependencies.review(tx, [job.name])
    return job


def stop_iteration(tx: Transaction, job: JobRecord) -> JobRecord:
    """Mark a job's current iteration as stopped, and begin to stop its tasks. Its schedule is left alone."""
    if job.state.is_final and not job.passed_over_for:
        return job
    events.record(tx, "job", job.name, "was stopped")
    endpoints.withdraw(tx, job.name)
    return reconciler.advance(tx, replace(job, state=JobState.STOPPED, passed_over_for=None))


@app.command(name="remove", role="operator", quota=False)
def remove(tx: Transaction, reference: str) -> JobRecord:
    """Begin to remove a job that is not running. The reconciler deletes its tasks, and then its record."""
    change_record.require_none(tx)
    job = _require_idle(tx, reference)
    if waiter := next((each for each in dependencies.downstream_jobs(tx, job.name) if each.is_waiting), None):
        raise Conflict(
            f"job {waiter.name} is waiting for {job.name}.\nStop or remove that one first.", code="job_awaited"
        )
    tx.delete(schedules.schedule_states, job.name)
    dependencies.link(tx, job.name, ())
    events.record(tx, "job", job.name, "was removed")
    state = job.state if job.state.is_final else JobState.STOPPED
    return reconciler.advance(tx, replace(job, removing=True, state=state))


@costs.estimate(50)
@app.command(name="note_fetched", role="operator", quota=False)
def note_fetched(tx: Transaction, name: str, iteration: int) -> None:
    """Record that all of an iteration's result files were fetched, so that retention may remove the job sooner.

    A job that failed because of a dependency is left unmarked: it may still run in this iteration, and produce files.
    """
    if (job := tx.get(jobs.jobs, name)) and job.iteration == iteration and job.is_over and not job.passed_over_for:
        jobs.save(tx, replace(job, unfetched=False))


def stored_spec(view: View, name: str) -> JobSpec | None:
    """Return the current spec of the named job, or None if the job does not exist or is being removed."""
    job = view.get(jobs.jobs, name)
    return jobs.current_spec(view, job) if job and not job.removing else None


def require_ended(view: View, name: str) -> None:
    """Raise `Conflict` if a job with this name exists and has not ended."""
    if (earlier := view.get(jobs.jobs, name)) and not earlier.is_over:
        raise Conflict(
            f"job {name} has not ended.\nPick another name, or run `raftctl job stop {name}`.", code="job_not_ended"
        )


def check_count(number: int) -> None:
    """Raise `TooLarge` if this many jobs cannot be applied together."""
    if number > MAX_AT_ONCE:
        raise TooLarge(f"at most {MAX_AT_ONCE:,} jobs can be applied together")


def writes_for(view: View, spec: JobSpec) -> int:
    """Estimate how many rows are written to define a job with this spec."""
    edges = set(spec.after).symmetric_difference(dependencies.upstream(view, spec.name))
    ports = 2 * len(spec.service.published) if spec.service else 0
    return iterations.writes_to_begin(spec) + len(edges) + len(spec.after) // 4 + ports


def differing(view: View, wanted: Sequence[JobSpec]) -> Steps[list[JobSpec]]:
    """Return those of the wanted specs that differ from the stored ones. Raise an error if two have the same name."""
    check_count(len(wanted))
    for name, times in Counter(spec.name for spec in wanted).items():
        if times > 1:
            raise Invalid(f"two jobs are called {name}")
    changed = []
    for spec in wanted:
        if spec != stored_spec(view, spec.name):
            changed.append(spec)
        yield
    return changed


def check(view: View, new: Sequence[JobSpec]) -> Steps[None]:
    """Raise an error unless all of these specs could be started together in the current state."""
    given, after = {spec.name: spec for spec in new}, {spec.name: spec.after for spec in new}
    for spec in new:
        if upgrades.is_done(view):
            specs.check_lengths(spec)
        specs.check(spec, has_items=bool(spec.items))
        _check_inputs(view, spec)
        _check_kind(view, spec)
        for earlier in spec.after:
            if (awaited := given.get(earlier) or stored_spec(view, earlier)) is None:
                raise NotFound(f"job {spec.name} comes after {earlier}, and there is no such job")
            if awaited.service:
                raise Invalid(f"job {spec.name} cannot come after {earlier}: a service never ends")
        yield
    endpoints.check(view, new)
    # A cycle has to pass through a new job that another comes after.
    awaited_names = {earlier for spec in new for earlier in spec.after}
    starts = [name for name in after if name in awaited_names or any(dependencies.downstream(view, name))]
    graph = yield from dependencies.reach(
        starts, lambda name: after[name] if name in after else dependencies.upstream(view, name)
    )
    if looped := (yield from dependencies.find_cycle(graph)):
        raise Invalid(f"`after` makes a cycle: job {looped} would have to come after itself", code="dependency_cycle")
    iterations.check_backlog(view, sum(not (job := view.get(jobs.jobs, name)) or job.is_over for name in after))


def _check_kind(view: View, spec: JobSpec) -> None:
    if (job := view.get(jobs.jobs, spec.name)) and (job.rollout or spec.service):
        if job.removing:
            raise Conflict(f"job {job.name} is being removed. Try again in a moment.")
        if not (job.rollout and spec.service):
            raise Conflict(
                f"job {job.name} cannot change its kind.\nStop it, and run `raftctl job rm {job.name}` first.",
                code="job_kind_changed",
            )


def _check_inputs(view: View, spec: JobSpec) -> None:
    for name in spec.disk_names:
        disks.resolve(view, name)
    for variable, secret in spec.secrets:
        if view.get(secrets.secrets, secret) is None:  # The error omits the name, which may be a value by mistake.
            raise NotFound(
                f"job {spec.name} needs a secret for {variable} that does not exist.\nSee `raftctl secret ls`."
            )


def _require_idle(view: View, reference: str) -> JobRecord:
    job = jobs.resolve(view, reference)
    if job.removing:
        raise NotFound(f"job {job.name} is being removed")
    if not job.is_over and not (job.is_waiting and not job.outgoing and not job.partial_rerun):
        raise Conflict(f"job {job.name} has not ended.\nRun `raftctl job stop {job.name}` first.", code="job_not_ended")
    return job


def define(tx: Transaction, new: Sequence[JobSpec], why: str) -> list[JobRecord]:
    """Begin a new iteration for each spec that has passed `check`. The caller must then call `dependencies.review`."""
    if any(spec.schedule or spec.after for spec in new):
        dependencies.raise_version(tx)
    return [_define_one(tx, spec, why) for spec in new]


def _define_one(tx: Transaction, spec: JobSpec, why: str) -> JobRecord:
    if spec.container:
        subnets.mark_in_use(tx)
    if spec.service:
        return services.define(tx, spec, why)
    job = iterations.begin(tx, spec, why, asleep=spec.schedule is not None)
    dependencies.link(tx, spec.name, spec.after)
    schedules.set_for(tx, spec)
    return job


def _start(tx: Transaction, name: str) -> JobRecord:
    dependencies.review(tx, [name])
    return reconciler.advance(tx, jobs.resolve(tx, name))

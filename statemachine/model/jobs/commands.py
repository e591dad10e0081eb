"""The commands that users send for jobs: submit, apply, rerun, roll back, stop and remove."""

from collections.abc import Iterable, Sequence
from typing import Annotated

from msgspec.structs import replace

from statemachine.kernel import App, Steps, Transaction, View, costs
from statemachine.kernel.commands import StoredAs
from statemachine.kernel.errors import Conflict, Denied, Invalid, NotFound
from statemachine.kernel.steps import finish
from statemachine.model import events
from statemachine.model.alerts import triggers
from statemachine.model.cluster import nodes, upgrades
from statemachine.model.containers import subnets
from statemachine.model.disks import queue as disk_queue, records as disks
from statemachine.model.inputs import sources
from statemachine.model.jobs import (
    change_record,
    dependencies,
    edits,
    iterations,
    reconciler,
    records as jobs,
    schedules,
    spec as specs,
    validation,
)
from statemachine.model.jobs.archive import fetches, receipts
from statemachine.model.jobs.edits import Edit
from statemachine.model.jobs.records import JobRecord, JobState, PartialRerun, Trigger
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.jobs.tasks import TASKS_PER_STEP
from statemachine.model.scheduling import confinement
from statemachine.model.scheduling.eligibility import Refusal, demands, mismatch
from statemachine.model.secrets import secret_values
from statemachine.model.services import discovery, endpoints, reconciler as services

app = App("raftctl.submissions")


def _cost_to_submit(spec: JobSpec) -> int:
    if spec.after or spec.schedule or spec.service or spec.mode == "global":
        return costs.HEAVY
    return 300 + 40 * min(max(0, spec.slots), TASKS_PER_STEP) + 10 * len(spec.files)


@costs.estimate(lambda _, call: _cost_to_submit(call.spec))
@app.command(name="submit", role="operator")
def submit(tx: Transaction, spec: JobSpec) -> JobRecord:
    """Start a new job, or a new iteration of a job that has ended, and return its record."""
    change_record.require_none(tx)
    spec = spec.written_by(operator=confinement.is_operator(tx))
    change_record.bounded(tx, check_submission(tx, spec, events.user_of(tx)))
    change_record.bounded(tx, check(tx, [spec]))
    define(tx, [Edit(spec)], iterations.new_run(tx, "submit"), "it was submitted")
    change_record.bounded(tx, schedules.check_limit(tx, [spec]))
    return _start(tx, spec.name)


@app.command(name="apply", role="operator")
def apply(tx: Transaction, wanted: tuple[JobSpec, ...]) -> tuple[tuple[str, int], ...]:
    """Create or update all of these jobs, or none.

    Return the name of each job that changed, with the iteration in which its change takes effect.
    """
    return _apply(tx, wanted, force=False)


@app.command(name="force_apply", role="operator")
def force_apply(tx: Transaction, wanted: tuple[JobSpec, ...]) -> tuple[tuple[str, int], ...]:
    """Do as `apply` does, even to jobs that belong to other users."""
    return _apply(tx, wanted, force=True)


def _apply(tx: Transaction, wanted: tuple[JobSpec, ...], *, force: bool) -> tuple[tuple[str, int], ...]:
    change_record.require_none(tx)
    marked = [spec.written_by(operator=confinement.is_operator(tx)) for spec in wanted]
    if not (needed := change_record.bounded(tx, edits.needed(tx, marked, force=force))):
        return ()
    changed = [edit.spec for edit in needed]
    change_record.check_writes(tx, (writes_for(tx, spec) for spec in changed))
    if not force:
        change_record.bounded(tx, edits.check_owners(tx, needed, events.user_of(tx)))
    change_record.bounded(tx, check(tx, changed))
    for spec in changed:  # First, so that two jobs can swap their ports.
        endpoints.withdraw(tx, spec.name)
    defined = define(tx, needed, iterations.new_run(tx, "apply"), "it was applied")
    change_record.bounded(tx, schedules.check_limit(tx, changed))
    dependencies.review(tx, [name for name, _ in defined])
    return defined


@app.command(name="rerun", role="operator")
def rerun(tx: Transaction, reference: str, partial: Annotated[PartialRerun | None, StoredAs("redo")]) -> JobRecord:
    """Start a job's next iteration now, and resume its schedule if that was stopped.

    A full rerun of a scheduled job runs its whole pipeline. A service's tasks are replaced as in a rolling update.
    """
    change_record.require_none(tx)
    edits.require_not_expired(tx, reference)
    if (job := jobs.resolve(tx, reference)).rollout and not job.removing:
        if partial:
            raise Conflict(f"job {job.name} is a service, which restarts what fails by itself")
        trigger = iterations.new_run(tx, "rerun")
        finish(check(tx, [spec := jobs.current_spec(tx, job).started_by(operator=trigger.is_operator)]))
        return reconciler.advance(tx, services.define(tx, spec, "it was rerun", trigger, restart=True))
    if job.is_scheduled and not partial and upgrades.is_done(tx):
        return rerun_pipeline(tx, reference, None)
    begin_again(tx, job.name, partial, iterations.new_run(tx, "rerun"))
    return _start(tx, job.name)


@app.command(name="rerun_pipeline", role="operator")
def rerun_pipeline(tx: Transaction, reference: str, partial: PartialRerun | None) -> JobRecord:
    """Rerun a batch job, or some of its slots, and then the rest of its pipeline."""
    upgrades.require(tx, "rerunning a pipeline")
    change_record.require_none(tx)
    edits.require_not_expired(tx, reference)
    if (job := jobs.resolve(tx, reference)).rollout:
        raise Conflict(f"job {job.name} is a service, so no job comes after it")
    names = change_record.bounded(tx, read_idle_pipeline(tx, job.name, confinement.is_operator(tx)))
    change_record.check_writes(tx, (schedules.writes_for(tx, name) for name in names))
    begin_again(tx, job.name, partial, trigger := iterations.new_run(tx, "rerun"))
    schedules.run(tx, job.name, names[1:], trigger)
    return _start(tx, job.name)


def read_idle_pipeline(view: View, head: str, is_operator: bool) -> Steps[list[str]]:
    """Return the names of the jobs in the pipeline of `head`, which comes first, or raise why it cannot be rerun."""
    names, busy = yield from schedules.read_pipeline(view, head)
    if busy:
        raise Conflict(f"job {busy} has not ended.\nRun `raftctl job stop {busy}` first.", code="job_not_ended")
    iterations.check_backlog(view, sum(jobs.resolve(view, name).is_over for name in names))
    latest = (jobs.latest_spec(view, jobs.resolve(view, name)) for name in names)
    yield from _check_confinement(view, (spec.started_by(operator=is_operator) for spec in latest))
    return names


def begin_again(tx: Transaction, name: str, partial: PartialRerun | None, trigger: Trigger) -> None:
    """Begin the next iteration of a batch job that is not running. The caller must then call `dependencies.review`."""
    job = _require_idle(tx, name)
    spec, last = jobs.latest_spec(tx, job), jobs.current_spec(tx, job)
    if partial and any(getattr(spec, field) != getattr(last, field) for field in ("slots", "items", "columns", "mode")):
        raise Conflict(f"job {name} has been given other slots since it ran.\nRerun all of it instead.")
    _check_disks_and_secrets(tx, spec)
    finish(_check_confinement(tx, [spec.started_by(operator=trigger.is_operator)]))
    iterations.check_backlog(tx, job.is_over)
    has_no_failure = job.state is JobState.SUCCEEDED and spec.mode != "global"
    if not (partial and not partial.missing and has_no_failure and upgrades.is_done(tx)):
        why = "it was rerun in part" if partial else "it was rerun"
        begun = iterations.begin(tx, spec, why, trigger, partial_rerun=partial)
        if spec is not last:
            dependencies.relink(tx, begun)
    if tx.get(schedules.schedule_states, name) is None:
        schedules.set_for(tx, spec)


@app.command(name="rollback", role="operator", quota=False)
def rollback(tx: Transaction, reference: str) -> JobRecord:
    """Roll a running service back to its last healthy version, or to the one before if it is running that."""
    change_record.require_none(tx)
    job = jobs.resolve(tx, reference)
    if job.rollout is None or job.state.is_final:
        raise Conflict(
            f"job {job.name} cannot be rolled back, because it is {'stopped' if job.rollout else 'a batch job'}"
        )
    job = services.roll_back(tx, job, "an operator asked", iterations.new_run(tx, "rollback"), is_failure=False)
    finish(check(tx, [jobs.current_spec(tx, job)]))
    return reconciler.advance(tx, job)


@app.command(name="stop", role="operator", quota=False)
def stop(tx: Transaction, reference: str) -> JobRecord:
    """Stop a job and its schedule."""
    change_record.require_none(tx)
    job = jobs.resolve(tx, reference)
    if tx.delete(schedules.schedule_states, job.name):
        events.record(tx, "job", job.name, "has had its schedule stopped", events.user_of(tx), code="schedule_stopped")
    job = stop_iteration(tx, job, events.user_of(tx))
    dependencies.review(tx, [job.name])
    return job


def stop_iteration(tx: Transaction, job: JobRecord, user: str | None = None) -> JobRecord:
    """Mark a job's current iteration as stopped, and begin to stop its tasks. Its schedule is left alone."""
    if job.recomputing:
        return reconciler.advance(tx, replace(job, stops_recomputing=True))
    if job.state.is_final and not job.passed_over_for:
        return job
    events.record(tx, "job", job.name, "was stopped", user, code="job_stopped")
    endpoints.withdraw(tx, job.name)
    return reconciler.advance(tx, replace(job, state=JobState.STOPPED, passed_over_for=None))


@app.command(name="remove", role="operator", quota=False)
def remove(tx: Transaction, reference: str) -> JobRecord:
    """Begin to remove a job that is not running, or forget one that retention has removed."""
    if (gone := tx.delete(edits.expired, reference)) and tx.get(jobs.jobs, reference) is None:
        return JobRecord("", reference, gone.iteration, 0, 0, gone.state, removing=True)
    return begin_removal(tx, reference, events.user_of(tx))


def begin_removal(tx: Transaction, reference: str, user: str | None) -> JobRecord:
    """Begin to remove a job that is not running. The reconciler deletes its tasks and history, and then its record."""
    change_record.require_none(tx)
    job = _require_idle(tx, reference)
    if waiter := next((each for each in dependencies.downstream_jobs(tx, job.name) if each.is_waiting), None):
        raise Conflict(
            f"job {waiter.name} is waiting for {job.name}.\nStop or remove that one first.", code="job_awaited"
        )
    sources.require_unused(tx, job.name)
    sources.release(tx, jobs.iteration_of(tx, job))
    tx.delete(schedules.schedule_states, job.name)
    dependencies.link(tx, job.name, ())
    jobs.delete_spec(tx, job.name, job.iteration + 1)
    tx.delete(jobs.owners, job.name)
    tx.delete(fetches.latest, job.name)
    triggers.forget(tx, job.name)
    events.record(tx, "job", job.name, "was removed", user, code="job_removed")
    state = job.state if job.state.is_final else JobState.STOPPED
    return reconciler.advance(tx, replace(job, removing=True, state=state))


@costs.estimate(50)
@app.command(name="note_fetched", role="operator", quota=False)
def note_fetched(tx: Transaction, name: str, iteration: int) -> None:
    """Record that all of an iteration's result files were fetched, so that it may be removed sooner."""
    receipts.note_files_fetched(tx, name, iteration)


def check_submission(view: View, spec: JobSpec, user: str | None) -> Steps[None]:
    """Raise `Conflict` if submitting this spec would replace a job that is unfinished, or end its scheduled runs."""
    name = spec.name
    if (earlier := view.get(jobs.jobs, name)) and not earlier.is_over:
        raise Conflict(
            f"job {name} has not ended.\nPick another name, or run `raftctl job stop {name}`.", code="job_not_ended"
        )
    yield from edits.check_owners(view, [Edit(spec)], user)
    recurs = earlier and upgrades.is_done(view) and (yield from schedules.Recurrence(view).of(name))
    if recurs and not (yield from schedules.Recurrence(view, [spec]).of(name)):
        raise Conflict(
            f"job {name} runs on a schedule, and this would take it off that schedule.\n"
            f"Pick another name, run it now with `raftctl job rerun {name}`, or change it with `raftctl apply`.",
            code="job_is_scheduled",
        )


def writes_for(view: View, spec: JobSpec) -> int:
    """Estimate how many rows are written to define a job with this spec."""
    edges = set(spec.after).symmetric_difference(dependencies.upstream(view, spec.name))
    ports = 2 * len(spec.service.published) if spec.service else 0
    return iterations.writes_to_begin(spec) + len(edges) + len(spec.after) // 4 + ports


def check(view: View, new: Sequence[JobSpec]) -> Steps[None]:
    """Raise an error unless all of these specs could be started together in the current state."""
    given, after = {spec.name: spec for spec in new}, {spec.name: spec.after for spec in new}
    for spec in new:
        if upgrades.is_done(view):
            validation.check_lengths(spec)
        if spec.columns or spec.max_failures:
            upgrades.require(view, "a sweep" if spec.columns else "`max_failures`")
        if spec.has_path_parts:
            upgrades.require(view, "a command with {.}, {/}, {//} or {/.}")
        if spec.notify:
            upgrades.require(view, "`notify`")
        validation.check(spec, has_items=bool(spec.items))
        _check_disks_and_secrets(view, spec)
        _check_kind(view, spec)
        discovery.check(view, spec, given)
        for earlier in spec.after:
            if (awaited := given.get(earlier) or edits.stored_spec(view, earlier)) is None:
                _require_expired_success(view, spec.name, earlier)
            elif awaited.service:
                raise Invalid(f"job {spec.name} cannot come after {earlier}: a service never ends")
        for wanted in spec.inputs:
            _check_producer(view, spec, wanted, given.get(wanted.job) or edits.stored_spec(view, wanted.job))
        yield
    endpoints.check(view, new)
    yield from _check_confinement(view, new)
    # A cycle has to pass through a new job that another comes after.
    awaited_names = {earlier for spec in new for earlier in spec.after}
    starts = [name for name in after if name in awaited_names or any(dependencies.downstream(view, name))]
    graph = yield from dependencies.reach(
        starts, lambda name: after[name] if name in after else dependencies.latest_upstream(view, name)
    )
    if looped := (yield from dependencies.find_cycle(graph)):
        raise Invalid(f"`after` makes a cycle: job {looped} would have to come after itself", code="dependency_cycle")
    iterations.check_backlog(view, sum(not (job := view.get(jobs.jobs, name)) or job.is_over for name in after))


def _check_confinement(view: View, new: Iterable[JobSpec]) -> Steps[None]:
    """Raise `Denied` if only managers could take a job's tasks, and they must not because it is an operator's."""
    seen = set[object]()
    for spec in (confinement.for_placement(view, each) for each in new):
        if (
            not spec.operator_role
            or (key := (demands(spec), home := disk_queue.home_of(view, spec.disk_names))) in seen
        ):
            continue
        seen.add(key)
        is_refused = False
        for node in [nodes.require(view, home)] if home else view.values(nodes.nodes):
            yield
            if (cause := mismatch(node, spec)) is None:
                break
            is_refused = is_refused or cause is Refusal.OPERATOR_ON_MANAGER
        else:
            if is_refused:
                raise Denied(
                    f"only managers could run job {spec.name}, and an operator's task there could take over the "
                    f"cluster.\n{confinement.CHOICES}.",
                    code="operator_on_manager",
                )


def _require_expired_success(view: View, name: str, earlier: str) -> None:
    """Raise `NotFound` unless a dependency that does not exist had succeeded before retention removed it."""
    if (gone := view.get(edits.expired, earlier)) is None:
        raise NotFound(f"job {name} comes after {earlier}, and there is no such job")
    if gone.state is not JobState.SUCCEEDED:
        raise NotFound(
            f"job {name} comes after {earlier}, which had {gone.state} when retention removed it.\n"
            f"To run that job again, run `raftctl job rm {earlier}` and then apply it.",
            code="job_expired",
        )


def _check_producer(view: View, spec: JobSpec, wanted: specs.Input, producer: JobSpec | None) -> None:
    """Raise an error if the job that an entry of `inputs` names could never give a task its files."""
    upgrades.require(view, "`inputs`")
    subject = f"job {spec.name} takes its inputs from {wanted.job}"
    if producer is None:
        raise NotFound(
            f"{subject}, and retention has removed that job with its results.\n"
            f"To run it again, run `raftctl job rm {wanted.job}` and then apply it.",
            code="job_expired",
        )
    if not producer.outputs:
        raise Invalid(f"{subject}, which has no `outputs`, and so no result files")
    if wanted.is_same_slot and producer.mode != "global" and producer.slots < spec.slots:
        raise Invalid(f"{subject} with `slots: same`, but has {spec.slots:,} slots to that job's {producer.slots:,}")


def _check_kind(view: View, spec: JobSpec) -> None:
    if (job := view.get(jobs.jobs, spec.name)) and (job.rollout or spec.service):
        if job.removing:
            raise Conflict(f"job {job.name} is being removed. Try again in a moment.")
        if not (job.rollout and spec.service):
            raise Conflict(
                f"job {job.name} cannot change its kind.\nStop it, and run `raftctl job rm {job.name}` first.",
                code="job_kind_changed",
            )


def _check_disks_and_secrets(view: View, spec: JobSpec) -> None:
    for name in spec.disk_names:
        disks.resolve(view, name)
    webhooks = (("its webhook", rule.secret) for rule in spec.notify if rule.secret)
    for variable, secret in (*spec.secrets, *webhooks):
        if (
            view.get(secret_values.secrets, secret) is None
        ):  # The error omits the name, which may be a value by mistake.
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


def define(tx: Transaction, new: Sequence[Edit], trigger: Trigger, why: str) -> tuple[tuple[str, int], ...]:
    """Make edits whose specs have passed `check`. The caller must then call `dependencies.review`.

    Return each job's name, with the iteration in which its edit takes effect.
    """
    if any(edit.spec.schedule or edit.spec.after for edit in new):
        dependencies.raise_version(tx)
    return tuple(
        (edit.spec.name, _define_one(tx, edit, trigger, why).iteration + (edit.effect == "next_run")) for edit in new
    )


def _define_one(tx: Transaction, edit: Edit, trigger: Trigger, why: str) -> JobRecord:
    spec = edit.spec
    if upgrades.is_done(tx):
        tx.put(jobs.owners, spec.name, jobs.Owner(trigger.user, has_applied=trigger.cause == "apply"))
        tx.delete(edits.expired, spec.name)
    if spec.container:
        subnets.mark_in_use(tx)
    if spec.service:
        return services.define(tx, spec, why, trigger)
    if edit.effect != "new_iteration":
        return edits.amend(tx, edit, trigger)
    job = iterations.begin(tx, spec, why, trigger, asleep=spec.schedule is not None)
    dependencies.link(tx, spec.name, spec.after)
    schedules.set_for(tx, spec)
    return job


def _start(tx: Transaction, name: str) -> JobRecord:
    dependencies.review(tx, [name])
    return reconciler.advance(tx, jobs.resolve(tx, name))

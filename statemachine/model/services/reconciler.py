"""The service reconciler, which keeps a healthy task in each slot of a service, and carries out updates and rollbacks.

A service's template is the part of its spec that a running task cannot change, and each task records the template that
it runs. `define` stores a new spec, and gives the service a new template if that part has changed. `advance` then takes
one bounded step: it computes a diff between the tasks and the spec (`diff.py`), applies it, and updates the `Rollout`
in the job's record. The job reconciler calls `advance` after each report, and whenever `has_work` is true.

A rollout is converging until every slot has a healthy task of the current template, and is then steady. If it makes no
progress for its timeout, an update is rolled back to the last steady template. If there is none, or the update's policy
is to pause, the rollout is marked as stalled.

The reconciler keeps these true:

- In a start-first update, a healthy old task is stopped only after its replacement is healthy.
- An update replaces at most `parallelism` healthy tasks at a time.
- A slot has at most one live task in each iteration.
- A task that ends unasked is replaced, after a back-off that grows while the slot keeps failing.
- Each step is computed from the tasks in the state, so a new leader needs no memory of the last one's work.
"""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from statemachine.kernel import SECOND, Transaction, View
from statemachine.kernel.errors import Conflict
from statemachine.kernel.views import is_full
from statemachine.model import events
from statemachine.model.alerts import triggers
from statemachine.model.cluster import upgrades
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.jobs.records import JobRecord, JobState, Phase, Rollout, Trigger
from statemachine.model.jobs.spec import DEFAULT_KEEP_RUNS, JobSpec, Service, UpdateSpec
from statemachine.model.jobs.tasks import TASKS_PER_STEP, Task, TaskState, back_off
from statemachine.model.names import new_id
from statemachine.model.reasons import Reason
from statemachine.model.services import endpoints
from statemachine.model.services.diff import ServiceDiff, ServiceSlot, compute_diff

CRASH_LOOP = 3
"""The number of consecutive failures at which a slot counts as being in a crash loop."""
_RECOVERED_AFTER = 60.0
"""The seconds that a task must run for its failure to start a new count of consecutive failures."""


def define(tx: Transaction, spec: JobSpec, why: str, trigger: Trigger, *, restart: bool = False) -> JobRecord:
    """Begin a service's next iteration. Its tasks are replaced only if the template changes, or if `restart` is set."""
    job = tx.get(jobs.jobs, spec.name)
    if job and job.rollout and not job.removing:
        is_same = not restart and same_template(jobs.current_spec(tx, job), spec)
        rollout = replace(job.rollout, template=job.rollout.template if is_same else _template(tx, job, spec, restart))
        job = replace(job, iteration=job.iteration + 1, state=JobState.RUNNING if job.running else JobState.PENDING)
    else:
        rollout, job = Rollout(new_id(tx)), JobRecord(new_id(tx), spec.name, 1, 0, tx.now)
    return _begin(tx, job, spec, replace(rollout, rolled_back=None), why, trigger)


def roll_back(tx: Transaction, job: JobRecord, why: str, trigger: Trigger, *, is_failure: bool) -> JobRecord:
    """Return a service to its last steady template or, if it is running that one, to the steady one before it.

    Tasks that still run the target template are kept.
    """
    assert job.rollout is not None
    if (target := job.rollout.good if job.rollout.is_updating else job.rollout.former) is None:
        raise Conflict(f"service {job.name} has no earlier version that was healthy", code="no_healthy_version")
    rollout = replace(job.rollout, template=target[1], rolled_back=why if is_failure else None)
    spec = jobs.spec_of(tx, job.name, target[0])
    return _begin(tx, job.counting(iteration=1), spec, rollout, f"it is rolled back, because {why}", trigger)


def same_template(one: JobSpec, other: JobSpec) -> bool:
    """Return whether two specs differ at most in their replicas, priority, published ports and update policy."""
    return _template_fields(one) == _template_fields(other)


def has_work(view: View, job: JobRecord) -> bool:
    """Return whether `advance` would change anything for this service."""
    diff = _within_quota(view, compute_diff(view, job))
    return (
        bool(diff or _is_overdue(view, job) or _unused_specs(view, job, diff)) or _with_progress(view, job, diff) != job
    )


def advance(tx: Transaction, job: JobRecord) -> JobRecord:
    """Take one bounded step with a service, store it, and return its new record."""
    was_steady, diff = _is_steady(job), compute_diff(tx, job)
    job = _with_progress(tx, job, diff)
    if _is_overdue(tx, job):
        job = _time_out(tx, job)
        diff = compute_diff(tx, job)
    old_tasks = (task for replica in diff.to_start for task in replica.outdated + replica.stopping)
    if any(task.iteration == job.iteration for task in old_tasks):
        job = _bump_iteration(tx, job)
        diff = compute_diff(tx, job)
    if _within_quota(tx, diff):
        _apply_diff(tx, job, diff)
        job = job.counting(dismissed=1)
        diff = compute_diff(tx, job)
    job = _with_progress(tx, job, diff)
    for iteration in _unused_specs(tx, job, diff):
        jobs.delete_spec(tx, job.name, iteration)
    if _is_steady(job) and not was_steady and not job.state.is_final:
        events.record(
            tx, "job", job.name, f"is steady: {job.slots} of {job.slots} replicas are healthy", code="service_steady"
        )
        triggers.note_steady(tx, job)
    return jobs.save(tx, job)


def _begin(tx: Transaction, job: JobRecord, spec: JobSpec, rollout: Rollout, why: str, trigger: Trigger) -> JobRecord:
    jobs.store_spec(tx, job, spec.started_by(operator=trigger.is_operator))
    _add_to_history(tx, job, trigger)
    endpoints.publish(tx, spec)
    code = "service_rolled_back" if trigger.cause == "rollback" else "iteration_began"
    events.record(tx, "job", job.name, f"began iteration {job.iteration}: {why}", trigger.user, code=code)
    rollout = replace(rollout, phase=Phase.CONVERGING, best=0, deadline=_deadline(tx, spec))
    return jobs.save(tx, replace(job, rollout=rollout, submitted_at=tx.now, disks=spec.disk_names))


def _add_to_history(tx: Transaction, job: JobRecord, trigger: Trigger) -> None:
    """Record who changed the service and when, and forget all but its latest earlier changes."""
    if not upgrades.is_done(tx):
        return
    earlier = list(jobs.iterations_of(tx, job.name))
    for old in earlier[:-DEFAULT_KEEP_RUNS]:
        tx.delete(jobs.iterations, (job.name, old.number))
    for last in earlier[-1:]:
        tx.put(jobs.iterations, (job.name, last.number), replace(last, ended_at=tx.now))
    tx.put(jobs.iterations, (job.name, job.iteration), jobs.Iteration(job.name, job.iteration, trigger, tx.now))


def _bump_iteration(tx: Transaction, job: JobRecord) -> JobRecord:
    """Begin a new iteration with the same spec, so that a replacement can start beside the task that it replaces.

    A slot may have only one live task in each iteration.
    """
    spec, job = jobs.current_spec(tx, job), job.counting(iteration=1)
    jobs.store_spec(tx, job, spec)
    return job


def _template(tx: Transaction, job: JobRecord, spec: JobSpec, restart: bool) -> str:
    """Return the template ID for a changed spec.

    Applying the last steady spec again reuses its ID, so the tasks that still run it are kept, as in a rollback.
    """
    good = job.rollout and job.rollout.good
    return good[1] if good and not restart and same_template(jobs.spec_of(tx, job.name, good[0]), spec) else new_id(tx)


def _template_fields(spec: JobSpec) -> JobSpec:
    service = replace(spec.service or Service(), published=(), update=UpdateSpec())
    return replace(spec, slots=0, service=service, operator_role=None, priority=0, notify=())


def _within_quota(view: View, diff: ServiceDiff) -> ServiceDiff:
    """Remove from the diff the first tasks of new slots, if the state is at its quota.

    A slot that has had a task still gets its next one, because its old tasks are deleted as new ones are created.
    """
    if is_full(view):
        diff.to_start = [replica for replica in diff.to_start if replica.ended or replica.outdated]
    return diff


def _apply_diff(tx: Transaction, job: JobRecord, diff: ServiceDiff) -> None:
    unplaced = [task for task in diff.to_stop if task.state is TaskState.PENDING]
    to_delete = sorted(diff.to_delete + unplaced, key=lambda task: task.state.is_final)
    tasks.delete(tx, to_delete[: 8 * TASKS_PER_STEP])
    for task in [task for task in diff.to_stop if task.state is not TaskState.PENDING][:TASKS_PER_STEP]:
        tx.put(tasks.tasks, task.id, replace(task, stop_asked_at=tx.now))
    for replica in diff.to_start[:TASKS_PER_STEP] if len(to_delete) <= 8 * TASKS_PER_STEP else ():
        task = _next_task(tx, job, replica)
        tx.put(tasks.tasks, task.id, task)


def _next_task(tx: Transaction, job: JobRecord, replica: ServiceSlot) -> Task:
    assert job.rollout is not None
    last = replica.ended[-1] if replica.ended else None
    failures = _failures(last) if last and last.template == job.rollout.template else 0
    if last and failures == CRASH_LOOP:
        events.record(
            tx,
            "warning",
            job.name,
            f"keeps failing in slot {replica.slot}: {last.reason or last.state}",
            code="service_crash_loop",
        )
        triggers.note(tx, job, "crash_loop", f"is in a crash loop: slot {replica.slot} keeps failing", [last])
    attempt = 1 + max((task.attempt for task in replica.ended + replica.stopping + replica.outdated), default=0)
    task = Task(new_id(tx), job.name, job.iteration, replica.slot, attempt, failures, only_on=replica.only_on)
    not_before = tx.clock + back_off(failures) if failures else None
    return replace(task, template=job.rollout.template, not_before=not_before, created_at=tx.now)


def _failures(last: Task) -> int:
    """Return the slot's number of consecutive failures, given its last ended task.

    Any ending that was not asked for is a failure, even with exit code 0. Being lost is one only after another failure.
    """
    if last.stop or (last.was_lost and not last.failures):
        return 0
    ran_for = (last.ended_at or 0) - last.started_at if last.started_at else 0
    return 1 if ran_for >= _RECOVERED_AFTER else last.failures + 1


def _with_progress(view: View, job: JobRecord, diff: ServiceDiff) -> JobRecord:
    """Return the job's record with its counts and its rollout recomputed from its tasks."""
    live = [task for each in diff.replicas for task in (each.current, *each.outdated, *each.stopping) if task]
    live += (task for task in diff.to_delete if not task.state.is_final)
    waiting = [task for task in live if task.state is TaskState.PENDING]
    job = replace(
        job,
        slots=job.slots if job.state.is_final else sum(replica.is_wanted for replica in diff.replicas),
        queued=len(waiting),
        delayed=sum(task.not_before is not None for task in waiting),
        running=len(live) - len(waiting),
    )
    assert job.rollout is not None
    rollout = replace(job.rollout, healthy=sum(task.is_serving for task in live))
    return replace(job, rollout=_progress(view, job, rollout, diff))


def _progress(view: View, job: JobRecord, rollout: Rollout, diff: ServiceDiff) -> Rollout:
    spec, done = jobs.current_spec(view, job), sum(replica.is_up for replica in diff.needed)
    if job.state.is_final:
        return replace(rollout, deadline=None)
    unwanted = (each for each in diff.replicas if not each.is_wanted)
    is_clear = not any(each.current or each.outdated or each.is_clearing for each in unwanted)
    if is_clear and all(replica.is_done for replica in diff.needed) and (diff.needed or not spec.slots):
        steady = replace(rollout, phase=Phase.STEADY, deadline=None, best=0)
        if not diff.needed:  # With no task, nothing is known of its template.
            return steady
        former = rollout.good if rollout.is_updating else rollout.former
        return replace(steady, good=(job.iteration, rollout.template), former=former)
    if done > rollout.best or rollout.phase is Phase.STEADY:
        rollout = replace(rollout, phase=Phase.CONVERGING, best=max(done, rollout.best), deadline=None)
    if rollout.phase is Phase.STALLED or _only_awaits_old_tasks(diff):
        return replace(rollout, deadline=None)
    return replace(rollout, deadline=rollout.deadline or _deadline(view, spec))


def _only_awaits_old_tasks(diff: ServiceDiff) -> bool:
    """Return whether the rollout waits only for old tasks to stop, in which case its timeout does not run."""
    unproven = (each.current for each in diff.needed if each.current and not each.is_up)
    if diff.to_start or any(task.node or task.failures for task in unproven):
        return False
    is_in_the_way = any(each.stopping and not each.current for each in diff.needed)
    return is_in_the_way or any(each.is_clearing for each in diff.replicas)


def _time_out(tx: Transaction, job: JobRecord) -> JobRecord:
    """Roll back a rollout that has passed its deadline, or mark it as stalled."""
    assert job.rollout is not None
    update = _update(jobs.current_spec(tx, job))
    why = f"no more of its new tasks became healthy within {update.timeout:g}s"
    if error := first_error(tx, job):
        why += f" ({error})"
    failed = [each.ended[-1] for each in compute_diff(tx, job).needed if each.ended and not each.is_up]
    if job.rollout.is_updating and update.on_failure == "rollback":
        triggers.note(tx, job, "rolled_back", f"was rolled back: {why}", failed)
        return roll_back(tx, job, why, Trigger(cause="rollback"), is_failure=True)
    events.record(tx, "warning", job.name, f"has stalled: {why}", code="service_stalled")
    triggers.note(tx, job, "stalled", f"has stalled: {why}", failed)
    return replace(job, rollout=replace(job.rollout, phase=Phase.STALLED, deadline=None))


def first_error(view: View, job: JobRecord) -> str | None:
    """Return the message of the first problem in the service's slots, or None if there is none."""
    return next((reason.message for reason in problems(compute_diff(view, job).needed)), None)


def problems(replicas: Iterable[ServiceSlot]) -> Iterator[Reason]:
    """Yield a reason for each of these slots whose current task is not receiving traffic.

    A rollout that times out stores the first message in the state, so the wording must not change.
    """
    for replica in replicas:
        if (task := replica.current) is None or task.is_serving:
            continue
        slot = f"slot {task.slot}"
        if task.failures and replica.ended:
            times = f"{task.failures} times in a row" if task.failures > 1 else "once"
            ending = f"has ended {times}, last with: {replica.ended[-1].reason or 'exit code 0'}"
            if task.failures >= CRASH_LOOP:
                yield Reason("crash_loop", f"{slot} is in a crash loop, and {ending}")
            else:
                yield Reason("replica_restarting", f"{slot} {ending}")
        elif task.health_status and task.health_status.last_error:
            yield Reason("replica_unhealthy", f"{slot} is not healthy: {task.health_status.last_error}")
        elif task.state is TaskState.PENDING and not task.not_before:
            beside = " beside its old task" * bool(replica.outdated)
            yield Reason("replica_unplaced", f"{slot} is waiting for a node that can take it{beside}")
        else:
            yield Reason("replica_starting", f"{slot} is starting")


def _unused_specs(view: View, job: JobRecord, diff: ServiceDiff) -> list[int]:
    """Return the iterations whose specs are needed by neither a task nor a possible rollback."""
    assert job.rollout is not None
    every = (task for each in diff.replicas for task in (each.current, *each.outdated, *each.stopping, *each.ended))
    used = {task.iteration for task in (*every, *diff.to_delete) if task}
    used |= {job.iteration, *(version[0] for version in (job.rollout.good, job.rollout.former) if version)}
    return [iteration for iteration in jobs.specs_of(view, job.name) if iteration not in used]


def _is_overdue(view: View, job: JobRecord) -> bool:
    return job.rollout is not None and job.rollout.deadline is not None and job.rollout.deadline <= view.clock


def _is_steady(job: JobRecord) -> bool:
    return job.rollout is not None and job.rollout.phase is Phase.STEADY


def _update(spec: JobSpec) -> UpdateSpec:
    return spec.service.update if spec.service else UpdateSpec()


def _deadline(view: View, spec: JobSpec) -> int:
    return view.clock + round(_update(spec).timeout * SECOND)

"""The service reconciler: it keeps a healthy task in each slot, and rolls from one template to the next, or back."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from statemachine.kernel.errors import Conflict
from statemachine.kernel.transaction import SECOND, Transaction
from statemachine.kernel.views import View, is_full
from statemachine.model import events
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.jobs.records import JobRecord, JobState, Phase, Rollout
from statemachine.model.jobs.spec import JobSpec, Service, UpdateSpec
from statemachine.model.jobs.tasks import TASKS_PER_STEP, Task, TaskState, back_off
from statemachine.model.names import new_id
from statemachine.model.reasons import Reason
from statemachine.model.services import endpoints
from statemachine.model.services.diff import ServiceDiff, ServiceSlot, compute_diff

CRASH_LOOP = 3
"""This many failures in a row."""
_RECOVERED_AFTER = 60.0
"""A task that has run for so long was not part of a crash loop."""


def define(tx: Transaction, spec: JobSpec, why: str, *, restart: bool = False) -> JobRecord:
    """Begin a service's next iteration. Its tasks are replaced only if their template changes, or to `restart`."""
    job = tx.get(jobs.jobs, spec.name)
    if job and job.rollout and not job.removing:
        is_same = not restart and same_template(jobs.current_spec(tx, job), spec)
        rollout = replace(job.rollout, template=job.rollout.template if is_same else _template(tx, job, spec, restart))
        job = replace(job, iteration=job.iteration + 1, state=JobState.RUNNING if job.running else JobState.PENDING)
    else:
        rollout, job = Rollout(new_id(tx)), JobRecord(new_id(tx), spec.name, 1, 0, tx.now)
    return _begin(tx, job, spec, replace(rollout, rolled_back=None), why)


def roll_back(tx: Transaction, job: JobRecord, why: str, *, is_failure: bool) -> JobRecord:
    """To what was last steady or, if that is what it runs, to what was before. Tasks that still run that, stay."""
    assert job.rollout is not None
    if (target := job.rollout.good if job.rollout.is_updating else job.rollout.former) is None:
        raise Conflict(f"service {job.name} has no earlier version that was healthy", code="no_healthy_version")
    rollout = replace(job.rollout, template=target[1], rolled_back=why if is_failure else None)
    spec = jobs.spec_of(tx, job.name, target[0])
    return _begin(tx, replace(job, iteration=job.iteration + 1), spec, rollout, f"it is rolled back, because {why}")


def same_template(one: JobSpec, other: JobSpec) -> bool:
    return _essence(one) == _essence(other)


def has_work(view: View, job: JobRecord) -> bool:
    todo = _feasible(view, compute_diff(view, job))
    return bool(todo or _is_overdue(view, job) or _unused_specs(view, job, todo)) or _reckon(view, job, todo) != job


def advance(tx: Transaction, job: JobRecord) -> JobRecord:
    """Take one bounded step with a service, and store it."""
    was_steady, todo = _is_steady(job), compute_diff(tx, job)
    job = _reckon(tx, job, todo)
    if _is_overdue(tx, job):
        job = _give_up(tx, job)
        todo = compute_diff(tx, job)
    elders = (task for replica in todo.to_start for task in replica.outdated + replica.stopping)
    if any(task.iteration == job.iteration for task in elders):
        job = _renumber(tx, job)
        todo = compute_diff(tx, job)
    if _feasible(tx, todo):
        _carry_out(tx, job, todo)
        job = job.counting(dismissed=1)
        todo = compute_diff(tx, job)
    job = _reckon(tx, job, todo)
    for iteration in _unused_specs(tx, job, todo):
        jobs.delete_spec(tx, job.name, iteration)
    if _is_steady(job) and not was_steady and not job.state.is_final:
        events.record(tx, "job", job.name, f"is steady: {job.slots} of {job.slots} replicas are healthy")
    return jobs.save(tx, job)


def _begin(tx: Transaction, job: JobRecord, spec: JobSpec, rollout: Rollout, why: str) -> JobRecord:
    jobs.store_spec(tx, job, spec)
    endpoints.publish(tx, spec)
    events.record(tx, "job", job.name, f"began iteration {job.iteration}: {why}")
    rollout = replace(rollout, phase=Phase.CONVERGING, best=0, deadline=_deadline(tx, spec))
    return jobs.save(tx, replace(job, rollout=rollout, submitted_at=tx.now, disks=spec.disk_names))


def _renumber(tx: Transaction, job: JobRecord) -> JobRecord:
    """A slot has one live task in an iteration. So a replacement that starts beside its elder takes the next."""
    spec, job = jobs.current_spec(tx, job), job.counting(iteration=1)
    jobs.store_spec(tx, job, spec)
    return job


def _template(tx: Transaction, job: JobRecord, spec: JobSpec, restart: bool) -> str:
    """Applying the last good spec again is a rollback by hand, and so spares the tasks that still run it."""
    good = job.rollout and job.rollout.good
    return good[1] if good and not restart and same_template(jobs.spec_of(tx, job.name, good[0]), spec) else new_id(tx)


def _essence(spec: JobSpec) -> JobSpec:
    return replace(spec, slots=0, service=replace(spec.service or Service(), published=(), update=UpdateSpec()))


def _feasible(view: View, todo: ServiceDiff) -> ServiceDiff:
    """At the quota, a slot that has had a task still gets its next, because old ones are deleted as it goes."""
    if is_full(view):
        todo.to_start = [replica for replica in todo.to_start if replica.ended or replica.outdated]
    return todo


def _carry_out(tx: Transaction, job: JobRecord, todo: ServiceDiff) -> None:
    unplaced = [task for task in todo.to_stop if task.state is TaskState.PENDING]
    doomed = sorted(todo.to_delete + unplaced, key=lambda task: task.state.is_final)
    tasks.delete(tx, doomed[: 8 * TASKS_PER_STEP])
    for task in [task for task in todo.to_stop if task.state is not TaskState.PENDING][:TASKS_PER_STEP]:
        tx.put(tasks.tasks, task.id, replace(task, stop_asked_at=tx.now))
    for replica in todo.to_start[:TASKS_PER_STEP] if len(doomed) <= 8 * TASKS_PER_STEP else ():
        task = _next_task(tx, job, replica)
        tx.put(tasks.tasks, task.id, task)


def _next_task(tx: Transaction, job: JobRecord, replica: ServiceSlot) -> Task:
    assert job.rollout is not None
    last = replica.ended[-1] if replica.ended else None
    failures = _failures(last) if last and last.template == job.rollout.template else 0
    if last and failures == CRASH_LOOP:
        events.record(tx, "warning", job.name, f"keeps failing in slot {replica.slot}: {last.reason or last.state}")
    attempt = 1 + max((task.attempt for task in replica.ended + replica.stopping + replica.outdated), default=0)
    task = Task(new_id(tx), job.name, job.iteration, replica.slot, attempt, failures, only_on=replica.only_on)
    not_before = tx.clock + back_off(failures) if failures else None
    return replace(task, template=job.rollout.template, not_before=not_before, created_at=tx.now)


def _failures(last: Task) -> int:
    """Any ending that was not asked for is one, even with exit code 0. A first loss is not the task's fault."""
    if last.stop or (last.was_lost and not last.failures):
        return 0
    ran_for = (last.ended_at or 0) - last.started_at if last.started_at else 0
    return 1 if ran_for >= _RECOVERED_AFTER else last.failures + 1


def _reckon(view: View, job: JobRecord, todo: ServiceDiff) -> JobRecord:
    """The record, with its counts and its phase as the tasks now have them."""
    live = [task for each in todo.replicas for task in (each.current, *each.outdated, *each.stopping) if task]
    live += (task for task in todo.to_delete if not task.state.is_final)
    waiting = [task for task in live if task.state is TaskState.PENDING]
    job = replace(
        job,
        slots=job.slots if job.state.is_final else sum(replica.is_wanted for replica in todo.replicas),
        queued=len(waiting),
        delayed=sum(task.not_before is not None for task in waiting),
        running=len(live) - len(waiting),
    )
    assert job.rollout is not None
    rollout = replace(job.rollout, healthy=sum(task.is_serving for task in live))
    return replace(job, rollout=_progress(view, job, rollout, todo))


def _progress(view: View, job: JobRecord, rollout: Rollout, todo: ServiceDiff) -> Rollout:
    spec, done = jobs.current_spec(view, job), sum(replica.is_up for replica in todo.needed)
    if job.state.is_final:
        return replace(rollout, deadline=None)
    unwanted = (each for each in todo.replicas if not each.is_wanted)
    is_clear = not any(each.current or each.outdated or each.is_clearing for each in unwanted)
    if is_clear and all(replica.is_done for replica in todo.needed) and (todo.needed or not spec.slots):
        steady = replace(rollout, phase=Phase.STEADY, deadline=None, best=0)
        if not todo.needed:  # With no task, nothing is known of its template.
            return steady
        former = rollout.good if rollout.is_updating else rollout.former
        return replace(steady, good=(job.iteration, rollout.template), former=former)
    if done > rollout.best or rollout.phase is Phase.STEADY:
        rollout = replace(rollout, phase=Phase.CONVERGING, best=max(done, rollout.best), deadline=None)
    if rollout.phase is Phase.STALLED or _only_awaits_old_tasks(todo):
        return replace(rollout, deadline=None)
    return replace(rollout, deadline=rollout.deadline or _deadline(view, spec))


def _only_awaits_old_tasks(todo: ServiceDiff) -> bool:
    """The time that they take to stop is not the new ones' fault, so the timeout begins when they have gone."""
    unproven = (each.current for each in todo.needed if each.current and not each.is_up)
    if todo.to_start or any(task.node or task.failures for task in unproven):
        return False
    is_in_the_way = any(each.stopping and not each.current for each in todo.needed)
    return is_in_the_way or any(each.is_clearing for each in todo.replicas)


def _give_up(tx: Transaction, job: JobRecord) -> JobRecord:
    assert job.rollout is not None
    update = _update(jobs.current_spec(tx, job))
    why = f"no more of its new tasks became healthy within {update.timeout:g}s"
    if error := first_error(tx, job):
        why += f" ({error})"
    if job.rollout.is_updating and update.on_failure == "rollback":
        return roll_back(tx, job, why, is_failure=True)
    events.record(tx, "warning", job.name, f"has stalled: {why}")
    return replace(job, rollout=replace(job.rollout, phase=Phase.STALLED, deadline=None))


def first_error(view: View, job: JobRecord) -> str | None:
    return next((reason.message for reason in problems(compute_diff(view, job).needed)), None)


def problems(replicas: Iterable[ServiceSlot]) -> Iterator[Reason]:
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


def _unused_specs(view: View, job: JobRecord, todo: ServiceDiff) -> list[int]:
    assert job.rollout is not None
    every = (task for each in todo.replicas for task in (each.current, *each.outdated, *each.stopping, *each.ended))
    used = {task.iteration for task in (*every, *todo.to_delete) if task}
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

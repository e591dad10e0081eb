"""Delivers alerts: starts a job for each attempt, retries with a back-off, and gives up after `LIFETIME`.

Every step is taken when an alert's `due` has come, and is computed from the state alone. An attempt's job brings that
time forward when it ends. An alert is deleted only once such a job has succeeded, so it is delivered at least once.

This module also checks the timers by which a scheduled run is overdue, and a service has recovered.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from statemachine.kernel import SECOND, App, AsyncLeadership, Steps, Transaction, View
from statemachine.kernel.hooks import read_in_slices
from statemachine.model import events
from statemachine.model.alerts import queue, records, triggers
from statemachine.model.alerts.records import Alert, alerts
from statemachine.model.cluster import disk_space, nodes
from statemachine.model.jobs import reconciler, records as jobs, schedules, tasks
from statemachine.model.jobs.records import JobRecord, JobState, Phase
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.names import new_id
from statemachine.model.scheduling import confinement
from statemachine.model.scheduling.eligibility import refusal

app = App("raftctl.alert_delivery")

LIFETIME = 24 * 3600 * SECOND
MAX_SENDING = 16
"""The most attempts of one owner that are under way at once."""
TIMERS_AT_ONCE = 4
_SHORT_BACK_OFF, _LONGEST_BACK_OFF = 15 * SECOND, 600 * SECOND
_PLACEMENT_TIMEOUT = 10 * SECOND
_ATTEMPT_TIMEOUTS = 3
"""How many times its task's `timeout` an attempt may take. That leaves time to pull an image or to copy files."""
WEBHOOK_ERRORS = {
    10: "its URL is not an http or https URL",
    11: "its host could not be reached",
    12: "its TLS certificate is not trusted",
    13: "it did not answer in time",
    14: "it answered with a redirect, which is not followed",
    15: "it refused the request, with an HTTP status of 4xx",
    16: "it failed, with an HTTP status of 5xx",
}
"""The meanings of the exit codes of the task that posts to a webhook."""


@app.command(name="step", quota=False)
def step(tx: Transaction, alert_id: str, variant: int | None) -> None:
    """Take the next step with an alert that is due. `variant` is the first of `_variants` that some node would take."""
    alert = tx.get(alerts, alert_id)
    if alert is None or alert.due is None or alert.due > tx.clock:
        return
    if alert.is_sending:
        _check_attempt(tx, alert)
    elif alert.attempts and tx.clock - alert.raised_at >= LIFETIME:
        queue.note_loss(tx, alert.job, f"its {alert.target} failed for a day, last because {alert.error}")
        queue.delete(tx, alert)
    elif _count_sending(tx, alert.owner) >= MAX_SENDING:
        tx.put(alerts, alert.id, replace(alert, due=None, is_parked=True))
    else:
        _start_attempt(tx, alert, variant)
    if _count_sending(tx, alert.owner) < MAX_SENDING and (first := next(tx.find(records.parked, alert.owner), None)):
        tx.put(alerts, first[0], replace(first[1], due=tx.clock, is_parked=False))


@app.while_leader
async def deliver_alerts(leader: AsyncLeadership) -> None:
    """Propose `step` for each alert that is due."""
    async for due in leader.deadlines(records.by_due):
        for alert_id in due:
            await leader.call(step, alert_id, await read_in_slices(leader, choose_variant, alert_id))


def choose_variant(view: View, alert_id: str) -> Steps[int | None]:
    """Return the position of the first spec for an alert's next attempt that some node would take now, if any."""
    if (alert := view.get(alerts, alert_id)) is None or alert.is_sending:
        return None
    for position, variant in enumerate(_variants(view, alert)):
        spec = confinement.for_placement(view, variant)
        for node in view.values(nodes.nodes):
            if not refusal(node, spec, view.get(disk_space.by_node, node.id)):
                return position
            yield
    return None


def _variants(view: View, alert: Alert) -> Iterator[JobSpec]:
    """Yield the specs with which an alert may be delivered, best first. The owner could submit each of them.

    The job's own constraints come first, but may be why it failed, or may pick nodes that cannot reach the webhook. An
    operator's webhook can go from a manager as the user nobody, if the manager's daemon is root.
    """
    spec = jobs.spec_of(view, alert.template_name, 1)
    if spec.command or alert.attempts % 3 < 2:
        yield spec
    yield (spec := replace(spec, constraints=()))
    if not spec.command:
        yield replace(spec, user="nobody")


def _count_sending(view: View, owner: str) -> int:
    return sum(1 for _ in view.find(records.sending, owner))


def _start_attempt(tx: Transaction, alert: Alert, variant: int | None) -> None:
    _remove_attempt(tx, alert)
    spec = None if variant is None else dict(enumerate(_variants(tx, alert))).get(variant)
    alert = replace(alert, attempts=alert.attempts + 1)
    if spec is None:
        _retry_later(tx, alert, "no node can take a task of the job's owner")
        return
    # The task is created here, because the reconciler creates none while the state is over its quota.
    job = JobRecord(new_id(tx), alert.attempt_name, 1, 1, tx.now, begun=1, queued=1)
    jobs.store_spec(tx, job, replace(spec, name=job.name))
    tx.put(jobs.owners, job.name, jobs.Owner(alert.owner or None, has_applied=False))
    task = tasks.Task(new_id(tx), job.name, 1, 0, created_at=tx.now)
    tx.put(tasks.tasks, task.id, task)
    jobs.save(tx, job)
    tx.put(alerts, alert.id, replace(alert, is_sending=True, due=tx.clock + _PLACEMENT_TIMEOUT))


def _check_attempt(tx: Transaction, alert: Alert) -> None:
    job = tx.get(jobs.jobs, alert.attempt_name)
    task = next((task for _, task in tx.find(tasks.by_slot, alert.attempt_name)), None)
    if job is None or task is None or job.removing:
        _retry_later(tx, alert, "its task was removed")
    elif job.state is JobState.SUCCEEDED:
        _remove_attempt(tx, alert)
        queue.delete(tx, alert)
        records.increment(tx, "alerts_delivered")
        if (outcome := records.outcome_of(tx, alert.job)).lost:
            tx.put(records.outcomes, alert.job, replace(outcome, lost=None))
        message = f"had its alert {alert.id} ({alert.incident.event}) delivered to its {alert.target}"
        events.record(tx, "job", alert.job, message, code="alert_delivered")
    elif job.state.is_final:
        known = None if jobs.current_spec(tx, job).command else WEBHOOK_ERRORS.get(task.exit_code or 0)
        _retry_later(tx, alert, known or f"its task ended with: {task.reason or job.state}")
    elif task.placed_at and tx.now - task.placed_at < _ATTEMPT_TIMEOUTS * (jobs.current_spec(tx, job).timeout or 0):
        tx.put(alerts, alert.id, replace(alert, due=tx.clock + _PLACEMENT_TIMEOUT))
    else:
        reconciler.advance(tx, replace(job, state=JobState.STOPPED))
        _retry_later(tx, alert, "its task did not end in time" if task.node else "no node took its task")


def _retry_later(tx: Transaction, alert: Alert, error: str) -> None:
    """Schedule the next attempt. The pause doubles up to 15 seconds, and then grows to a tenth of the alert's age."""
    if alert.error is None:
        message = f"has an alert for its {alert.target} that will be tried again: {error}"
        events.record(tx, "warning", alert.job, message, code="alert_delayed")
    longest = min(max(_SHORT_BACK_OFF, (tx.clock - alert.raised_at) // 10), _LONGEST_BACK_OFF)
    pause = min(SECOND << min(alert.attempts - 1, 10), longest)
    tx.put(alerts, alert.id, replace(alert, is_sending=False, error=error, due=tx.clock + pause))


def _remove_attempt(tx: Transaction, alert: Alert) -> None:
    """Remove the job of an alert's last attempt. One whose task has not ended is left to retention."""
    if (job := tx.get(jobs.jobs, alert.attempt_name)) and job.is_over and not job.removing:
        tx.delete(jobs.owners, job.name)
        reconciler.advance(tx, replace(job, removing=True))


@app.command(name="check_timers", quota=False)
def check_timers(tx: Transaction, due: tuple[str, ...]) -> None:
    """Report each of these jobs if its scheduled run has still not started, or it is a service that has recovered."""
    for name in due[:TIMERS_AT_ONCE]:
        if (timer := tx.get(records.timers, name)) is None or timer.due > tx.clock:
            continue
        tx.delete(records.timers, name)
        job, schedule = jobs.resolve(tx, name), tx.get(schedules.schedule_states, name)
        if job.rollout and job.rollout.phase is Phase.STEADY and not job.state.is_final:
            tx.put(records.outcomes, name, replace(records.outcome_of(tx, name), is_failing=False))
            triggers.note(tx, job, "recovered", "has recovered: every replica has been healthy for a minute")
        elif schedule and (schedule.queued or triggers.is_unstarted(job)):
            cause = "its previous run has not ended" if schedule.queued else "no task has been placed"
            message = f"is overdue: its run has not started for {triggers.OVERDUE_AFTER // 60} minutes, as {cause}"
            events.record(tx, "warning", name, message, code="run_overdue")
            triggers.note(tx, job, "overdue", message)


@app.while_leader
async def watch_timers(leader: AsyncLeadership) -> None:
    """Propose `check_timers` when a timer is due."""
    async for due in leader.deadlines(records.timers_by_due):
        await leader.call(check_timers, due[:TIMERS_AT_ONCE])

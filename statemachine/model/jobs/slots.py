"""Giving slots their first tasks. Only a few wait at a time, however large the job or the backlog."""

from msgspec.structs import replace

from statemachine.kernel.transaction import SECOND, Transaction
from statemachine.kernel.views import View, is_full
from statemachine.model.cluster import nodes, record as cluster
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.jobs.records import JobRecord
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.jobs.tasks import Task, TaskState
from statemachine.model.names import new_id
from statemachine.model.scheduling.eligibility import is_eligible, mismatch

STEP = 128
"""The most tasks that one command makes or stops for a job. The planner proposes more until it is done."""
FIRST_BACK_OFF, LONGEST_BACK_OFF = SECOND // 2, 60 * SECOND
_BACKLOG = 4096
"""What the unfinished jobs share out for their waiting tasks. Each may have one."""
_SKIPPED_AT_ONCE = 1024


def can_begin(view: View, job: JobRecord) -> bool:
    if job.state.is_final or job.is_waiting or job.outgoing or job.partial_rerun or is_full(view):
        return False
    spec = jobs.current_spec(view, job)
    return is_survey_due(view, job) if spec.mode == "global" else _shortfall(view, job, spec) > 0


def is_survey_due(view: View, job: JobRecord) -> bool:
    return job.surveyed != cluster.get(view).node_changes


def begin_some(tx: Transaction, job: JobRecord) -> JobRecord:
    if not can_begin(tx, job):
        return job
    spec = jobs.current_spec(tx, job)
    return _survey(tx, job, spec) if spec.mode == "global" else _begin_in_order(tx, job, spec)


def _shortfall(view: View, job: JobRecord, spec: JobSpec) -> int:
    """A slot that is waiting out a back-off leaves its turn to another."""
    unbegun = min(job.slots - job.begun, job.slots - job.ended - job.live)
    share = max(1, min(STEP, _BACKLOG // max(1, jobs.job_counts(view).unfinished)))
    return min(unbegun, jobs.concurrency(view, spec) - job.live + job.delayed, share - job.queued)


def _begin_in_order(tx: Transaction, job: JobRecord, spec: JobSpec) -> JobRecord:
    wanted, made, slot = _shortfall(tx, job, spec), 0, job.begun
    while made < wanted and slot < min(job.slots, job.begun + _SKIPPED_AT_ONCE):
        if next(tx.find(tasks.by_slot, job.name, job.iteration, slot), None) is None:  # Or a rerun has kept its result.
            task = Task(new_id(tx), job.name, job.iteration, slot, item=spec.item(tx, slot), created_at=tx.now)
            tx.put(tasks.tasks, task.id, task)
            made += 1
        slot += 1
    return replace(job.counting(queued=made), begun=slot)


def _survey(tx: Transaction, job: JobRecord, spec: JobSpec) -> JobRecord:
    """Give up the waiting slots of nodes that have gone or changed, and make one for each eligible node with none."""
    for _, task in tx.find(tasks.unstopped, job.name, job.iteration):
        if task.state is TaskState.PENDING and (how := _lost_its_node(tx, task, spec)):
            reason = f"node {nodes.name_of(tx, task.only_on or '')} {how} before it started"
            job = drop(tx, job, task, reason).counting(failed=1)
    made = 0
    for node in tx.values(nodes.nodes):
        if is_eligible(node, spec) and next(tx.find(tasks.pinned, job.name, job.iteration, node.id), None) is None:
            if made == STEP:
                return job
            task = Task(new_id(tx), job.name, job.iteration, job.begun, only_on=node.id, created_at=tx.now)
            tx.put(tasks.tasks, task.id, task)
            job, made = job.counting(slots=1, begun=1, queued=1), made + 1
    return replace(job, surveyed=cluster.get(tx).node_changes)


def _lost_its_node(view: View, task: Task, spec: JobSpec) -> str | None:
    node = view.get(nodes.nodes, task.only_on or "")
    if node is None or node.is_gone:
        return "went away"
    return f"became {why}" if (why := mismatch(node, spec)) else None


def drop(tx: Transaction, job: JobRecord, task: Task, reason: str | None = None) -> JobRecord:
    """End a task that was never placed. The caller counts its slot, unless it is of an earlier iteration."""
    is_current = task.iteration == job.iteration
    dropped = replace(task, state=TaskState.STOPPED, item=None, not_before=None, reason=reason, ended_at=tx.now)
    tx.put(tasks.tasks, task.id, replace(dropped, ordinal=job.ended if is_current else None))
    return job.counting(queued=-1, delayed=-bool(task.not_before)) if is_current else job.counting(outgoing=-1)


def back_off(setbacks: int) -> int:
    return int(min(FIRST_BACK_OFF * 2 ** min(setbacks - 1, 20), LONGEST_BACK_OFF)) if setbacks else 0

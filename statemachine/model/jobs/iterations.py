"""Beginning a batch job's next iteration, and deleting the tasks and specs of its earlier iterations."""

from itertools import islice

from msgspec.structs import replace

from statemachine.kernel import Transaction, View
from statemachine.kernel.errors import TooLarge
from statemachine.model import events
from statemachine.model.cluster import nodes
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.jobs.records import JobRecord, PartialRerun
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.jobs.tasks import Task, TaskState
from statemachine.model.names import new_id

MAX_UNFINISHED = 10_000
_CLEARED_AT_ONCE = 256


def check_backlog(view: View, more: int) -> None:
    """Raise `TooLarge` if `more` further jobs would exceed the cluster's limit on unfinished jobs."""
    if more and jobs.job_counts(view).unfinished + more > MAX_UNFINISHED:
        raise TooLarge(f"the cluster is at its limit of {MAX_UNFINISHED:,} unfinished jobs. Wait for some to end.")


def begin(
    tx: Transaction, spec: JobSpec, why: str, *, asleep: bool = False, partial_rerun: PartialRerun | None = None
) -> JobRecord:
    """Store the record and the spec of a job's next iteration. The caller must then call `dependencies.review`."""
    earlier = tx.get(jobs.jobs, spec.name)
    job = JobRecord(
        id=earlier.id if earlier else new_id(tx),
        name=spec.name,
        iteration=earlier.iteration + 1 if earlier else 1,
        slots=0 if spec.mode == "global" else spec.slots,
        submitted_at=tx.now,
        outgoing=earlier.outgoing + earlier.live if earlier else 0,
        oldest_iteration=earlier.oldest_iteration if earlier else 1,
        partial_rerun=partial_rerun,
        is_scheduled=spec.schedule is not None,
        asleep=asleep,
        blocked=bool(spec.after),
        unfetched=bool(spec.outputs),
        disks=spec.disk_names,
    )
    jobs.store_spec(tx, job, spec)
    events.record(tx, "job", job.name, f"began iteration {job.iteration}: {why}")
    return jobs.save(tx, job)


def writes_to_begin(spec: JobSpec) -> int:
    """Estimate how many rows `begin` and the review after it write. A large spec counts as several rows."""
    return 12 + sum(1 for _ in spec.chunks()) + (len(spec.files) + len(spec.env) + len(spec.command)) // 4


def can_clear(job: JobRecord) -> bool:
    """Return whether the job has an iteration to delete, and no task of an earlier iteration is still live."""
    return job.has_garbage and not job.outgoing


def clear_some(tx: Transaction, job: JobRecord) -> JobRecord:
    """Delete a bounded part of the job's oldest iteration, and return the job's updated record, not yet stored.

    A task whose result a partial rerun keeps is moved to the current iteration instead.
    """
    if not can_clear(job):
        return job
    rerun = job.partial_rerun if job.oldest_iteration == job.iteration - 1 else None
    old = [task for _, task in islice(tx.find(tasks.by_slot, job.name, job.oldest_iteration), _CLEARED_AT_ONCE)]
    to_delete = []
    for task in old:
        if rerun and _is_kept(tx, task, rerun):
            job = _carry_over(tx, job, task)
        else:
            to_delete.append(task)
    tasks.delete(tx, to_delete)
    job = job.counting(dismissed=len(old))
    if len(old) == _CLEARED_AT_ONCE:
        return job
    jobs.delete_spec(tx, job.name, job.oldest_iteration)
    return replace(job.counting(oldest_iteration=1), partial_rerun=None if rerun else job.partial_rerun)


def _is_kept(view: View, task: Task, partial_rerun: PartialRerun) -> bool:
    """Return whether a partial rerun keeps this task's result. Only the attempt that ended its slot can be kept."""
    is_wanted = task.state is TaskState.SUCCEEDED or (task.state is TaskState.FAILED and not partial_rerun.failed)
    if task.ordinal is None or not is_wanted:
        return False
    node = view.get(nodes.nodes, task.node or "")
    return not partial_rerun.missing or (node is not None and not node.is_gone)


def _carry_over(tx: Transaction, job: JobRecord, task: Task) -> JobRecord:
    kept = replace(task, iteration=job.iteration, ordinal=job.ended, ran_in=task.ran_in or task.iteration)
    tx.put(tasks.tasks, task.id, kept)
    if task.only_on:
        job = replace(job, slots=job.slots + 1, begun=max(job.begun, task.slot + 1))
    return job.counting(completed=1) if task.state is TaskState.SUCCEEDED else job.counting(failed=1)

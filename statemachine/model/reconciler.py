"""The job reconciler: the commands that turn slots into tasks, and count each slot's ending exactly once."""

from itertools import islice

from msgspec.structs import replace

from statemachine.kernel import blobs
from statemachine.kernel.app import App
from statemachine.kernel.errors import Conflict, Denied
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View, is_full
from statemachine.model import cluster, events, jobs, nodes, specs, tasks
from statemachine.model.jobs import JobRecord, JobState
from statemachine.model.names import new_id
from statemachine.model.specs import JobSpec
from statemachine.model.tasks import Report, Task, TaskState

app = App("raftctl.reconciler")

STEP = 128
"""The most tasks that one command makes, stops or removes for a job. The planner proposes more until it is done."""


@app.command
def submit(tx: Transaction, spec: JobSpec) -> JobRecord:
    """Start a job, or a new iteration of one that is over."""
    specs.check(spec, has_items=bool(spec.items))
    earlier = tx.get(jobs.jobs, spec.name)
    if earlier is None:
        job = JobRecord(new_id(tx), spec.name, 1, spec.slots, tx.now)
    elif earlier.is_over:
        job = JobRecord(earlier.id, spec.name, earlier.iteration + 1, spec.slots, tx.now)
        job = replace(job, oldest_iteration=earlier.oldest_iteration)
    else:
        raise Conflict(f"job {spec.name} has not ended.\nPick another name, or run `raftctl job stop {spec.name}`.")
    blobs.retain(tx, spec.chunks())
    tx.put(jobs.specs, (job.name, job.iteration), spec)
    events.record(tx, "job", job.name, f"began iteration {job.iteration}")
    return _advance(tx, job)


@app.command(quota=False)
def stop(tx: Transaction, reference: str) -> JobRecord:
    job = jobs.resolve(tx, reference)
    if job.state.is_final:
        return job
    events.record(tx, "job", job.name, "was stopped")
    return _advance(tx, replace(job, state=JobState.STOPPED))


@app.command(quota=False)
def remove(tx: Transaction, reference: str) -> JobRecord:
    job = jobs.resolve(tx, reference)
    if not job.is_over:
        raise Conflict(f"job {job.name} has not ended.\nRun `raftctl job stop {job.name}` first.")
    return _advance(tx, replace(job, removing=True))


@app.command(quota=False)
def reconcile(tx: Transaction, name: str) -> None:
    if job := tx.get(jobs.jobs, name):
        _advance(tx, job)


@app.command(quota=False)
def report(tx: Transaction, node_id: str, reports: tuple[Report, ...]) -> None:
    """Record what a node has seen of its own tasks. A report that is repeated or late is ignored."""
    touched: dict[str, None] = {}
    for seen in reports:
        task = tx.get(tasks.tasks, seen.task)
        if task and task.node not in (None, node_id):
            raise Denied("a node may report only on its own tasks")
        if task is None or task.node is None or not task.may_become(seen.state):
            continue
        observed = task.with_report(seen, tx.now)
        if seen.state.is_final:
            _end(tx, observed)
            touched[task.job] = None
        else:
            tx.put(tasks.tasks, task.id, observed)
    for name in touched:
        reconcile(tx, name)


@app.command(quota=False)
def evict(tx: Transaction, node_id: str) -> None:
    """Give up on some tasks of a node that is down or leaving."""
    node = tx.get(nodes.nodes, node_id)
    if node and node.is_gone:
        reason = f"node {node.name} {'was removed' if node.leaving else 'went down'}"
        stranded = islice(tx.find(tasks.live_by_node, node_id), STEP)
        report(tx, node_id, tuple(Report(task.id, TaskState.LOST, task.pid, reason=reason) for _, task in stranded))


def has_work(view: View, job: JobRecord) -> bool:
    """Whether `reconcile` would change anything."""
    return job.has_garbage or bool(_tasks_to_stop(view, job)) or _shortfall(view, job) > 0


def _advance(tx: Transaction, job: JobRecord) -> JobRecord:
    job = _remove_old_iteration(tx, job)
    if job.oldest_iteration > job.iteration:
        tx.delete(jobs.jobs, job.name)
        return job
    for task in _tasks_to_stop(tx, job):
        if task.state is TaskState.PENDING:
            tx.put(
                tasks.tasks,
                task.id,
                replace(task, state=TaskState.STOPPED, item=None, ordinal=job.ended, ended_at=tx.now),
            )
            job = replace(job, queued=job.queued - 1, stopped=job.stopped + 1)
        else:
            tx.put(tasks.tasks, task.id, replace(task, stop_asked_at=tx.now))
    if count := _shortfall(tx, job):
        spec = jobs.spec_of(tx, job.name, job.iteration)
        for slot in range(job.begun, job.begun + count):
            task = Task(new_id(tx), job.name, job.iteration, slot, item=spec.item(tx, slot), created_at=tx.now)
            tx.put(tasks.tasks, task.id, task)
        job = replace(job, begun=job.begun + count, queued=job.queued + count)
    if job.ended >= job.slots and not job.state.is_final:
        job = replace(job, state=JobState.FAILED if job.failed else JobState.SUCCEEDED)
        events.record(tx, "job", job.name, f"has {job.state}: {job.completed} of {job.slots} slots succeeded")
    tx.put(jobs.jobs, job.name, job)
    return job


def _shortfall(view: View, job: JobRecord) -> int:
    """How many slots should begin now. Only a few tasks wait at a time, however large the job."""
    if job.state.is_final or is_full(view):
        return 0
    concurrency = jobs.spec_of(view, job.name, job.iteration).concurrency
    if concurrency is None:
        concurrency = max(1, cluster.get(view).ready_millicores // 1000)
    return max(0, min(job.slots - job.begun, concurrency - job.live, STEP - job.queued))


def _tasks_to_stop(view: View, job: JobRecord) -> list[Task]:
    if job.state is not JobState.STOPPED:
        return []
    return [task for _, task in islice(view.find(tasks.unstopped, job.name), STEP)]


def _end(tx: Transaction, task: Task) -> None:
    """Store a placed task's final state, free its room, and either retry its slot or count it."""
    assert task.node is not None
    job = jobs.resolve(tx, task.job)
    spec = jobs.spec_of(tx, task.job, task.iteration)
    node = nodes.require(tx, task.node)
    nodes.save(tx, replace(node, used=node.used - spec.needs, tasks=node.tasks - 1))
    job = replace(job, running=job.running - 1)
    if job.state is not JobState.STOPPED and _deserves_retry(task, spec):
        failures = task.failures + (task.state is not TaskState.LOST)
        retry = Task(
            new_id(tx), task.job, task.iteration, task.slot, task.attempt + 1, failures, task.item, created_at=tx.now
        )
        tx.put(tasks.tasks, retry.id, retry)
        job = replace(job, queued=job.queued + 1)
    else:
        task = replace(task, ordinal=job.ended)
        if task.state is TaskState.SUCCEEDED:
            job = replace(job, completed=job.completed + 1)
        elif job.state is JobState.STOPPED and task.state is not TaskState.FAILED:
            job = replace(job, stopped=job.stopped + 1)
        else:
            job = replace(job, failed=job.failed + 1)
    tx.put(tasks.tasks, task.id, replace(task, item=None))
    tx.put(jobs.jobs, job.name, job)


def _deserves_retry(task: Task, spec: JobSpec) -> bool:
    if task.state is TaskState.LOST:
        return spec.on_lost == "retry"
    return task.state is not TaskState.SUCCEEDED and task.failures < spec.retries


def _remove_old_iteration(tx: Transaction, job: JobRecord) -> JobRecord:
    """An iteration is replaced or removed only once it is over, so none of its tasks is live."""
    if not job.has_garbage:
        return job
    doomed = [task for _, task in islice(tx.find(tasks.by_slot, job.name, job.oldest_iteration), STEP)]
    tasks.delete(tx, doomed)
    if len(doomed) == STEP:
        return job
    if spec := tx.delete(jobs.specs, (job.name, job.oldest_iteration)):
        blobs.release(tx, spec.chunks())
    return replace(job, oldest_iteration=job.oldest_iteration + 1)

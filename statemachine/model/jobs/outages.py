"""Decides how long the tasks of a silent node are waited for, and when they are given up as lost.

A silent node may be dead, or it may be cut off and still running its tasks. A service's tasks are given up as soon as
the node is down, since another replica can take their place. A batch task would lose its work, so it stays live until
the node has been silent for the job's `lost_after`. Until then it keeps its room, its leases and its slot, and the
job's next iteration does not start. If the node returns, it reports what happened as if it had never been away.

The wait ends early if the node is removed. On a node that is down, it also ends for a task that someone has asked to
be rid of: when its job is stopped, or at the deadline of a drain. A lease on a shared disk has a deadline of its own,
which `kv/expiry.py` enforces.

`reconciler.mark_lost` reviews one node: it ends the tasks that are `overdue`, and calls `update` to store the remaining
waits and the time of the next review.
"""

from collections import Counter
from collections.abc import Container, Iterator
from functools import cache

from msgspec.structs import replace

from statemachine.kernel import SECOND, Transaction, View
from statemachine.model.cluster import nodes, record as cluster
from statemachine.model.cluster.nodes import Node, NodeState
from statemachine.model.disks import leases
from statemachine.model.jobs import losses, records as jobs, tasks
from statemachine.model.jobs.losses import Outage, Wait
from statemachine.model.jobs.records import JobRecord
from statemachine.model.jobs.tasks import Task, TaskState
from statemachine.model.reasons import Reason

_NODES_NAMED = 5

_waiting_for_node = tasks.tasks.index(
    "waiting_for_node", lambda task: task.only_on if task.state is TaskState.PENDING and not task.template else None
)


def has_given_up(view: View, node: Node, job: JobRecord) -> bool:
    """Return whether a job no longer expects this node to return."""
    outage = view.get(losses.outages, node.id)
    if outage is None or node.leaving or job.rollout:
        return node.is_gone
    return _deadline(view, node, outage, job) <= view.clock


def overdue(view: View, node: Node) -> Iterator[Task]:
    """Yield the node's live tasks that are to be marked as lost now."""
    is_given_up = cache(lambda name: has_given_up(view, node, jobs.resolve(view, name)))
    for _, task in view.find(tasks.live_by_node, node.id):
        if is_given_up(task.job) or (task.evicted and node.is_gone):
            yield task


def describe_loss(node: Node) -> str:
    """Return the reason that is stored in a task that was lost with this node. The texts must not change."""
    if node.leaving:
        return f"node {node.name} was removed"
    return f"node {node.name} {'went down' if node.is_gone else 'was stopped, and did not return in time'}"


def update(tx: Transaction, node: Node) -> None:
    """Store which jobs still wait for a silent node, and when the node must next be reviewed."""
    if (outage := tx.get(losses.outages, node.id)) is None:
        return
    placed = Counter(task.job for _, task in tx.find(tasks.live_by_node, node.id) if not task.template)
    prefetched = Counter(task.job for _, task in tx.find(tasks.live_by_node, node.id) if task.is_prefetched)
    unplaced = Counter(task.job for _, task in tx.find(_waiting_for_node, node.id))
    waits, must_replan = [], False
    for name, count in (placed + unplaced).items():
        job = jobs.resolve(tx, name)
        if (deadline := _deadline(tx, node, outage, job)) > tx.clock:
            away = placed[name] - prefetched[name] if _is_limited_by_cores(tx, job) else 0
            waits.append(Wait(name, deadline, count, away))
        elif unplaced[name]:  # The reconciler fails these slots when it next matches the job to the nodes.
            must_replan = True
    review_at = tx.clock if any(overdue(tx, node)) else min((wait.deadline for wait in waits), default=None)
    if losses.save(tx, node.id, Outage(outage.since, review_at, tuple(waits))) or must_replan:
        totals = cluster.get(tx)
        cluster.put(tx, replace(totals, node_changes=totals.node_changes + 1))


def nodes_to_review(view: View, changed_jobs: Container[str]) -> list[str]:
    """Return the IDs of the nodes that must be reviewed before their outage says so.

    Those are the nodes that nothing waits for, and those for which one of these jobs now has a different deadline.
    """
    gone = view.find(nodes.gone_with_tasks)
    found = [node_id for node_id, node in gone if node.leaving or view.get(losses.outages, node_id) is None]
    for node_id, outage in view.find(losses.by_review):
        for wait in outage.waits:
            job = view.get(jobs.jobs, wait.job) if wait.job in changed_jobs else None
            if job and _deadline(view, nodes.require(view, node_id), outage, job) != wait.deadline:
                found.append(node_id)
    return list(dict.fromkeys(found))


def is_output_awaited(view: View, task: Task) -> bool:
    """Return whether a reader of this task's output or files should keep trying if its node does not answer."""
    node = view.get(nodes.nodes, task.node or "")
    if node is None or has_given_up(view, node, jobs.resolve(view, task.job)):
        return False
    return task.state is not TaskState.LOST or node.state not in (NodeState.DOWN, NodeState.STOPPED)


def reasons(view: View, job: JobRecord) -> Iterator[Reason]:
    """Yield a reason for each of the first few silent nodes that a job waits for, with the time that is left."""
    for node, wait in _waits_of(view, job)[:_NODES_NAMED]:
        held = (lease.task for _, lease in view.find(leases.by_node, node.id) if lease.job == job.name)
        expiries = (expiry.at for task_id in held if (expiry := view.get(leases.deadlines, task_id)))
        seconds = max(0, min([wait.deadline, *expiries]) - view.clock) // SECOND
        count = "1 task waits" if wait.tasks == 1 else f"{wait.tasks:,} tasks wait"
        yield Reason(
            "awaiting_node",
            f"{count} for node {node.name}, which is {node.state}, for another {_format_duration(seconds)}. "
            f"If it is gone for good, `raftctl node rm {node.name}` ends the wait",
        )


def awaited_nodes(view: View, job: JobRecord) -> list[str]:
    """Return the names of the first few silent nodes that a job waits for."""
    return sorted(node.name for node, _ in _waits_of(view, job)[:_NODES_NAMED])


def _waits_of(view: View, job: JobRecord) -> list[tuple[Node, Wait]]:
    if job.rollout or job.is_over:
        return []
    found = ((node_id, wait) for node_id, outage in view.find(losses.by_review) for wait in outage.waits)
    return [(nodes.require(view, node_id), wait) for node_id, wait in found if wait.job == job.name]


def _deadline(view: View, node: Node, outage: Outage, job: JobRecord) -> int:
    """Return the time, on the cluster clock, at which a batch job gives up a silent node.

    The job's current spec also decides for the tasks of its earlier iterations, so that an edit can shorten a wait.
    """
    if node.is_gone and job.is_cut_short:
        return outage.since
    lost_after = int(jobs.current_spec(view, job).lost_after * SECOND)
    return outage.since + (lost_after if node.is_gone else max(lost_after, cluster.get(view).node_ttl))


def _is_limited_by_cores(view: View, job: JobRecord) -> bool:
    """Return whether a job's other slots could be held back by the number of cores of the ready nodes."""
    spec = jobs.current_spec(view, job)
    return job.slots > 1 and spec.concurrency is None and spec.mode != "global" and not (spec.disks or spec.gpus)


def _format_duration(seconds: int) -> str:
    hours, minutes = divmod(seconds // 60, 60)
    return f"{hours}h{minutes}m" if hours else f"{minutes}m{seconds % 60}s" if minutes else f"{seconds}s"

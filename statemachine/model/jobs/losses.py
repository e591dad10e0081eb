"""The stored records of nodes' outages, and of how often a node died while it ran a slot.

An outage begins when a node's session expires or its daemon announces that it is stopping, and ends when the node
registers again. `outages.py` decides how long the node's tasks are waited for.

A task may be what kills its node, so a slot is retried after only so many deaths. A node counts as having died if its
session expired while it was up. Being drained, removed or stopped cleanly does not count.

These records have their own tables, because runners of release 0.1 read tasks and refuse unknown fields. None is
written before the cluster's upgrade.
"""

from msgspec.structs import replace

from statemachine.kernel import SECOND, App, Record, Transaction, View
from statemachine.model.cluster import upgrades
from statemachine.model.cluster.nodes import Node, NodeState

app = App("raftctl.losses")

MAX_DEATHS = 3
_TIME_TO_REPORT = 60 * SECOND
"""How long after a dead node's return the loss of one of its earlier tasks is put down to its death."""


class Wait(Record):
    """One job's wait for a silent node."""

    job: str
    deadline: int
    """The time, on the cluster clock, at which the job gives the node up."""
    tasks: int
    """The number of the job's tasks that are on the node, or that can run only there."""
    away: int = 0
    """The number of those tasks that are counted in the `away` table."""


class Outage(Record):
    """A node's current silence, and the batch jobs that wait for it to end."""

    since: int
    """The time, on the cluster clock, at which the node was last heard from."""
    review_at: int | None
    """The time at which `reconciler.mark_lost` must next look at the node's tasks, or None if no job waits for it."""
    waits: tuple[Wait, ...] = ()


class TasksAway(Record):
    """The number of a job's live tasks that are on silent nodes."""

    count: int


class Died(Record):
    """A marker for a node that had not announced that it was stopping when it last went down."""

    at: float
    """The Unix time at which the node was marked down."""
    returned: int | None = None
    """The time, on the cluster clock, at which the node registered again."""


class Deaths(Record):
    """The number of a slot's earlier attempts whose node died."""

    count: int


outages = app.table("outages", Outage)
"""The table of the current outages, keyed by node ID."""
by_review = outages.index("review", lambda outage: outage.review_at)
away = app.table("away", TasksAway)
"""The table of `TasksAway` by job name, for the jobs whose concurrency is the number of cores of the ready nodes."""
died = app.table("died", Died)
"""The table of the nodes that last went down without announcing that they were stopping, keyed by node ID."""
deaths = app.table("deaths", Deaths)
"""The table of how many of each slot's earlier attempts lost their node to a crash.

It is keyed by the ID of the slot's current task. A task has no row if its count is zero.
"""


def record_stop(tx: Transaction, node_id: str) -> None:
    """Begin the outage of a node whose daemon has announced that it is stopping."""
    if upgrades.is_done(tx):
        tx.put(outages, node_id, Outage(tx.clock, tx.clock))
        tx.delete(died, node_id)


def record_expiry(tx: Transaction, node: Node, last_heard: int) -> None:
    """Begin or continue the outage of a node whose session has expired. Call this before it is marked down."""
    if node.state is NodeState.DOWN or not upgrades.is_done(tx):
        return
    outage = tx.get(outages, node.id) or Outage(last_heard, None)
    tx.put(outages, node.id, replace(outage, review_at=tx.clock))
    if node.state is not NodeState.STOPPED:
        tx.put(died, node.id, Died(tx.now))


def record_return(tx: Transaction, node_id: str) -> None:
    """End the outage of a node that has registered, if it had one."""
    if outage := tx.delete(outages, node_id):
        _count_away(tx, outage.waits, ())
    if (death := tx.get(died, node_id)) and death.returned is None:
        tx.put(died, node_id, replace(death, returned=tx.clock))


def forget(tx: Transaction, node_id: str) -> None:
    """Delete what is recorded about a node. If it is down, its tasks are then lost without a wait."""
    tx.delete(died, node_id)
    record_return(tx, node_id)


def request_review(tx: Transaction, node_id: str) -> None:
    """Have the leader look at a node's tasks again at once, if the node is silent."""
    if (outage := tx.get(outages, node_id)) and outage.review_at != tx.clock:
        tx.put(outages, node_id, replace(outage, review_at=tx.clock))


def save(tx: Transaction, node_id: str, outage: Outage) -> bool:
    """Replace the record of a node's outage, and return whether that changed the concurrency of any job."""
    old = tx.get(outages, node_id)
    tx.put(outages, node_id, outage)
    return _count_away(tx, old.waits if old else (), outage.waits)


def tasks_away(view: View, job: str) -> int:
    """Return how many of a job's tasks use no core of a ready node, and so do not count against its concurrency."""
    row = view.get(away, job)
    return row.count if row else 0


def died_under(view: View, node_id: str, placed_at: float) -> bool:
    """Return whether the loss, now, of a task that was placed at this Unix time is due to the death of its node.

    A node that has rebooted may be back before its tasks are given up, and then reports them as lost itself.
    """
    if (death := view.get(died, node_id)) is None:
        return False
    return death.returned is None or (placed_at <= death.at and view.clock <= death.returned + _TIME_TO_REPORT)


def earlier_deaths(view: View, task_id: str) -> int:
    """Return how many nodes died under the earlier attempts at this task's slot."""
    return (view.get(deaths, task_id) or Deaths(0)).count


def _count_away(tx: Transaction, old: tuple[Wait, ...], new: tuple[Wait, ...]) -> bool:
    """Update the `away` table for a change of one outage's waits, and return whether the table changed."""
    changes = {wait.job: wait.away for wait in new}
    for wait in old:
        changes[wait.job] = changes.get(wait.job, 0) - wait.away
    for job, change in changes.items():
        if change and (count := tasks_away(tx, job) + change):
            tx.put(away, job, TasksAway(count))
        elif change:
            tx.delete(away, job)
    return any(changes.values())

"""Counts of how often a node died while it ran a slot. A task may be what kills its node, so such retries are limited.

A node counts as having died if its session expired while it was up. Being drained, removed or stopped cleanly does not
count. The counts have their own table, because runners of release 0.1 read tasks and refuse unknown fields.
"""

from statemachine.kernel import App, Record, Transaction, View
from statemachine.model.cluster import upgrades
from statemachine.model.cluster.nodes import Node, NodeState

app = App("raftctl.losses")

MAX_DEATHS = 3


class Died(Record):
    """A marker for a node that had not announced that it was stopping when it last went down."""


class Deaths(Record):
    """The number of a slot's earlier attempts whose node died."""

    count: int


class TasksAway(Record):
    """The number of a job's live tasks that are on silent nodes."""

    count: int


away = app.table("away", TasksAway)
"""The table of `TasksAway` by job name, for the jobs whose concurrency is the number of cores of the ready nodes."""
died = app.table("died", Died)
"""The table of the nodes that last went down without announcing that they were stopping, keyed by node ID."""
deaths = app.table("deaths", Deaths)
"""The table of how many of each slot's earlier attempts lost their node to a crash.

It is keyed by the ID of the slot's current task. A task has no row if its count is zero.
"""


def record_expiry(tx: Transaction, node: Node) -> None:
    """Record whether a node whose session has expired counts as having died. Call this before it is marked down."""
    if node.state is NodeState.STOPPED:
        tx.delete(died, node.id)
    elif node.state is not NodeState.DOWN and upgrades.is_done(tx):
        tx.put(died, node.id, Died())


def has_died(view: View, node: Node) -> bool:
    """Return whether the node is down, and went down without announcing that it was stopping."""
    return node.state is NodeState.DOWN and view.get(died, node.id) is not None


def tasks_away(view: View, job: str) -> int:
    """Return how many of a job's tasks use no core of a ready node, and so do not count against its concurrency."""
    row = view.get(away, job)
    return row.count if row else 0


def earlier_deaths(view: View, task_id: str) -> int:
    """Return how many nodes died under the earlier attempts at this task's slot."""
    return (view.get(deaths, task_id) or Deaths(0)).count

"""How often a slot's node has died under it. A task may be what kills its node, so its slot is not retried for ever.

A node has died if it fell silent while it was up. Being drained, removed while up, or stopped in order is no death.
The counts are a table of their own, because runners of release 0.1 read tasks and refuse unknown fields.
"""

from statemachine.kernel.app import App
from statemachine.kernel.records import Record
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View
from statemachine.model.cluster import upgrades
from statemachine.model.cluster.nodes import Node, NodeState

app = App("raftctl.losses")

MAX_DEATHS = 3


class Died(Record):
    """The last time that this node went down, it had not said that it was stopping."""


class Deaths(Record):
    count: int


died = app.table("died", Died)
"""By node."""
deaths = app.table("deaths", Deaths)
"""By task: those under the earlier attempts at its slot, if there were any."""


def record_expiry(tx: Transaction, node: Node) -> None:
    """For a node whose session has lapsed, before it is marked as down."""
    if node.state is NodeState.STOPPED:
        tx.delete(died, node.id)
    elif node.state is not NodeState.DOWN and upgrades.is_done(tx):
        tx.put(died, node.id, Died())


def has_died(view: View, node: Node) -> bool:
    return node.state is NodeState.DOWN and view.get(died, node.id) is not None


def earlier_deaths(view: View, task_id: str) -> int:
    return (view.get(deaths, task_id) or Deaths(0)).count

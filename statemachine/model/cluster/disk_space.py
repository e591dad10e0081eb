"""How much disk space each node has for tasks, as the node last reported it.

This is a separate table, and not a field of `Node`, because clients of release 0.1 read nodes and refuse unknown
fields.
"""

from statemachine.kernel import App, Record, Transaction, costs
from statemachine.model import events
from statemachine.model.cluster import nodes
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.resources import MAX_RESOURCES

app = App("raftctl.disk_space")

_MAX_TEXT = 250


class FreeSpace(Record):
    """The free space on one file system that tasks work in."""

    available: int = 0
    """The bytes that tasks with a `disk_space` may use in total, including what they have already written."""
    shortage: str | None = None
    """A message that says where space is short and how much is free, or None if there is room for a new task."""


class DiskSpace(Record):
    """A node's report of the free space on the file systems that its tasks work in."""

    data: FreeSpace
    """The free space on the file system of the node's data directory."""
    other_users: FreeSpace | None = None
    """The free space where tasks of other users work, if that is not the data directory's file system."""

    def for_job(self, node: nodes.Node, spec: JobSpec) -> FreeSpace:
        """Return the free space that limits a task of this job on `node`.

        A shortage in the data directory applies to every task, because each needs some space there wherever it works.
        """
        is_other_user = spec.driver == "process" and spec.user not in (None, node.user)
        return self.other_users if self.other_users and is_other_user and not self.data.shortage else self.data

    @property
    def shortage(self) -> str | None:
        return self.data.shortage or (self.other_users.shortage if self.other_users else None)


by_node = app.table("by_node", DiskSpace)
"""The table of each node's latest report of its disk space, keyed by node ID.

A node of release 0.1 makes no report, and has no row.
"""


@costs.estimate(100)
@app.command(name="report", role="runner", quota=False)
def report(tx: Transaction, node_id: str, space: DiskSpace) -> None:
    """Store a node's report of its disk space, and record an event when a shortage begins or ends."""
    node, before = nodes.require(tx, node_id), tx.get(by_node, node_id)
    space = DiskSpace(_bounded(space.data), space.other_users and _bounded(space.other_users))
    was_short = bool(before and before.shortage)
    if space.shortage and not was_short:
        events.record(tx, "warning", node.name, f"is out of disk space: {space.shortage}", code="node_disk_full")
    elif was_short and not space.shortage:
        events.record(tx, "node", node.name, "has disk space for tasks again", code="node_disk_recovered")
    if space != before:
        tx.put(by_node, node_id, space)


def _bounded(space: FreeSpace) -> FreeSpace:
    return FreeSpace(
        max(0, min(space.available, MAX_RESOURCES.disk_space)), space.shortage and space.shortage[:_MAX_TEXT]
    )

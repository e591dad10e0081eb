"""Promoting, demoting and removing nodes.

Demotion and removal each take two commands. Between them, the leader takes a manager's vote out of the Raft membership,
so that no node votes without a manager's record.
"""

from msgspec.structs import replace

from statemachine.kernel import App, AsyncLeadership, Transaction
from statemachine.kernel.errors import Conflict
from statemachine.model import events
from statemachine.model.apps import migrations
from statemachine.model.cluster import disk_space, front_ends, gateways, identity, nodes, trust, upgrades
from statemachine.model.cluster.nodes import MANAGER, RUNNER, Node, NodeState
from statemachine.model.containers import images, subnets
from statemachine.model.disks import provisioning
from statemachine.model.jobs import losses, tasks
from statemachine.model.kv import sessions
from statemachine.model.scheduling import confinement

app = App("raftctl.roles")

departed_runners = nodes.nodes.index(
    "departed_runners", lambda node: (node.role == RUNNER and node.leaving and not node.tasks) or None
)


@app.command(name="promote", role="admin", quota=False)
def promote(tx: Transaction, reference: str) -> None:
    """Make a READY runner a manager.

    The node learns of it from its gateway, and is a learner until it has caught up.
    """
    node = nodes.resolve(tx, reference)
    if node.gives_up_vote:
        raise Conflict(f"{node.name} is being {'removed' if node.leaving else 'demoted'}", code="node_leaving")
    if node.role == MANAGER:
        return
    if node.state is not NodeState.READY:
        raise Conflict(f"{node.name} is {node.state}, and only a ready node can be promoted", code="node_not_ready")
    trust.require_no_rotation(tx, "promote a node")
    upgrades.check_can_manage(tx, node.name, node.version)
    confinement.check_promotion(tx, node)
    nodes.save(tx, replace(node, role=MANAGER))
    confinement.replan(tx)
    gateways.unassign(tx, node.id)
    events.record(tx, "node", node.name, "was promoted to a manager", code="node_promoted")


@app.command(name="force_promote", role="admin", quota=False)
def force_promote(tx: Transaction, reference: str) -> None:
    """Promote a runner, even if it has run operators' tasks."""
    tx.delete(confinement.exposed_runners, nodes.resolve(tx, reference).id)
    promote(tx, reference)


@app.command(name="begin_demotion", quota=False)
def begin_demotion(tx: Transaction, node_id: str) -> None:
    """Mark a manager as being demoted, so that the leader takes away its vote."""
    node = nodes.require(tx, node_id)
    if node.embedded:
        raise Conflict(f"{node.name} runs inside another program, so it cannot be a runner", code="node_embedded")
    if node.role == MANAGER:
        _require_another_manager(tx, node)
        nodes.save(tx, replace(node, demoting=True))


@app.command(name="finish_demotion", quota=False)
def finish_demotion(tx: Transaction, node_id: str) -> None:
    """Make a manager that is being demoted a runner. The leader proposes this once it no longer votes."""
    node = tx.get(nodes.nodes, node_id)
    if node and node.demoting:
        nodes.save(tx, replace(node, role=RUNNER, demoting=False, tenure=node.tenure + 1))
        tx.delete(nodes.command_sets, node_id)
        migrations.forget(tx, node_id)
        confinement.replan(tx)
        events.record(tx, "node", node.name, "was demoted to a runner", code="node_demoted")


@app.command(name="begin_removal", quota=False)
def begin_removal(tx: Transaction, node_id: str, force: bool = False) -> None:
    """Mark a node as being removed. If it has the only copy of a disk, that is refused unless `force` is set."""
    node = nodes.require(tx, node_id)
    if not force:
        provisioning.require_no_disks(tx, node)
    _require_another_manager(tx, node)
    nodes.save(tx, replace(node, leaving=True))
    gateways.unassign(tx, node_id)


@app.command(name="finish_removal", quota=False)
def finish_removal(tx: Transaction, node_id: str) -> None:
    """Delete a node whose vote and tasks have been given up. Its ID can never be used again."""
    node = tx.get(nodes.nodes, node_id)
    if node and node.leaving and not node.tasks:
        provisioning.forget_node(tx, node_id)
        tx.delete(subnets.subnets, node_id)
        erase(tx, node_id)
        tx.put(nodes.removed, node_id, nodes.Tombstone(node.name))
        events.record(tx, "node", node.name, "was removed", code="node_removed")


def erase(tx: Transaction, node_id: str) -> None:
    """Delete a node's record and the rows that are keyed by its ID, without leaving a tombstone."""
    tx.delete(nodes.nodes, node_id)
    tx.delete(nodes.command_sets, node_id)
    migrations.forget(tx, node_id)
    tx.delete(sessions.sessions, node_id)
    tx.delete(tasks.deletions, node_id)
    tx.delete(identity.holders, node_id)
    tx.delete(confinement.exposed_runners, node_id)
    tx.delete(disk_space.by_node, node_id)
    tx.delete(trust.node_progress, node_id)
    tx.delete(images.reports, node_id)
    tx.delete(front_ends.by_node, node_id)
    losses.forget(tx, node_id)


@app.while_leader
async def remove_runners(leader: AsyncLeadership) -> None:
    """Propose `finish_removal` for each runner that is being removed, once it has no tasks left."""
    async for _ in leader.changes(nodes.nodes):
        for node_id, _node in list(leader.view.find(departed_runners)):
            await leader.call(finish_removal, node_id)


def _require_another_manager(tx: Transaction, node: Node) -> None:
    if all(manager.id == node.id or manager.gives_up_vote for manager in nodes.managers(tx)):
        raise Conflict(f"{node.name} is the only manager that is not being removed or demoted", code="last_manager")

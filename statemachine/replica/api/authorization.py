"""What a remote client or runner may ask for. Whatever is not listed here is for the node's owner alone."""

from typing import Any

from statemachine.kernel import blobs, dedup
from statemachine.kernel.app import combine
from statemachine.kernel.commands import Procedure
from statemachine.kernel.errors import Denied, Removed
from statemachine.kernel.views import View
from statemachine.model import builtin, events
from statemachine.model.cluster import config, drains, join, nodes, roles, users
from statemachine.model.cluster.users import Role
from statemachine.model.containers import registries, subnets
from statemachine.model.disks import leases, migration, provisioning, records as disks, views as disk_views
from statemachine.model.jobs import (
    commands as job_commands,
    dependencies,
    large_changes,
    plan,
    records as jobs,
    retention,
    secrets,
    tasks,
    views as job_views,
)
from statemachine.model.kv import closing, locks, sessions, store as kv
from statemachine.model.services import endpoints
from statemachine.protocol.requests import cluster as r
from statemachine.replica.consensus.peers import REMOVED
from transports.link import Identity

_PROCEDURES: dict[Role, list[Procedure[Any, ..., Any]]] = {
    Role.READER: [
        kv.get,
        events.page,
        config.listing,
        retention.policy,
        subnets.describe,
        registries.disk_of_registry,
        endpoints.addresses,
        drains.progress,
        nodes.resolve,
        jobs.resolve,
        dependencies.is_unsettled,
        *combine([job_views.app, job_views.stories_app, disk_views.app]).queries.values(),
    ],
    Role.WRITER: [
        dedup.open_client,
        kv.put,
        kv.delete,
        kv.transact,
        sessions.begin,
        sessions.renew,
        closing.close,
        locks.acquire,
    ],
    Role.OPERATOR: [
        blobs.write,
        *combine([job_commands.app]).commands.values(),
        large_changes.begin_jobs,
        large_changes.begin_removal,
        large_changes.outcome,
        plan.preview,
        secrets.put,
        secrets.remove,
        secrets.listing,
        retention.set_policy,
        provisioning.create,
        provisioning.remove,
        provisioning.remove_unmade,
        migration.begin,
        migration.cancel,
        *combine([registries.app]).commands.values(),
    ],
    Role.ADMIN: [
        config.change,
        join.invite,
        drains.begin,
        nodes.cordon,
        nodes.label,
        roles.promote,
        subnets.configure,
        users.add,
        users.remove,
        users.everyone,
    ],
}
_FOR_RUNNERS = {jobs.spec_of.name, blobs.read.name, tasks.unknown.name}
_WATCHED_BY_RUNNERS = (
    (tasks.tasks.name, tasks.live_by_node.name),
    (tasks.deletions.name, None),
    (disks.volumes.name, disks.by_node.name),
    (leases.leases.name, leases.by_node.name),
)
_WATCHES = {
    events.counts.name: Role.READER,
    jobs.jobs.name: Role.READER,
    nodes.nodes.name: Role.ADMIN,
}
_REQUESTS: dict[Role, list[type[r.Request[Any]]]] = {
    Role.READER: [
        r.Barrier,
        r.GetStatus,
        r.ListNodes,
        r.Check,
        r.Scan,
        r.NextEntries,
        r.NextChanges,
        r.NextRows,
        r.CloseCursor,
        r.ReadOutput,
        r.ReadFiles,
    ],
    Role.ADMIN: [r.GetJoinAddress, r.Certify, r.HandOver, r.RemoveNode, r.DemoteNode],
}

_BY_NAME = {procedure.name: role for role, procedures in _PROCEDURES.items() for procedure in procedures}
_BY_TYPE = {kind: role for role, kinds in _REQUESTS.items() for kind in kinds}


def role_of(view: View, peer: Identity) -> Role | None:
    """A manager that comes as a client is renewing its own process's sessions."""
    if peer.role == users.USER:
        user = view.get(users.users, peer.name)
        return user.role if user and user.key == peer.key else None
    node = view.get(nodes.nodes, nodes.id_of(peer.name))
    if node is None or node.key != peer.key:
        return None
    if peer.role == nodes.MANAGER:
        return Role.WRITER if (node.role, node.voter) == (peer.role, peer.name) else None
    return Role.READER if peer.role == nodes.RUNNER and not node.leaving else None


def require_role(view: View, peer: Identity) -> Role:
    if role := role_of(view, peer):
        return role
    if peer.role == users.USER:
        raise Denied(f"the cluster does not know these credentials for {peer.name}: the user has been removed")
    node = view.get(nodes.nodes, peer.name)
    if view.get(nodes.removed, nodes.id_of(peer.name)) or (node and node.leaving):
        raise Removed(REMOVED)
    raise Denied(f"the cluster has no {peer.role} with this certificate")


def check(view: View, peer: Identity, request: r.AnyRequest) -> None:
    role = require_role(view, peer)
    if peer.role == nodes.RUNNER and _is_for_running_tasks(view, peer.name, request):
        return
    for needed in _needs(request):
        if needed and role.covers(needed):
            continue
        if peer.role == nodes.RUNNER:
            raise Denied("this node is a runner, which may only read.\nRun that on a manager, or with --credentials.")
        if needed is None:
            raise Denied("no user may do that. Run it on a manager, with --data-dir.")
        if needed is Role.WRITER:  # Every write begins with such a request, whatever role the rest of it takes.
            raise Denied(f"the user {peer.name} has the role {role}, which may only read")
        raise Denied(f"that takes the role {needed}, and the user {peer.name} has the role {role}")


def _is_for_running_tasks(view: View, runner: str, request: r.AnyRequest) -> bool:
    match request:
        case r.Read(query):
            return query in _FOR_RUNNERS
        case r.Reads(reads):
            return all(read.query in _FOR_RUNNERS for read in reads)
        case r.ReadVolume():
            return migration.may_read(view, runner, request.incoming, request.source)
        case r.Watch(table, index, value):
            is_own = value == runner and (table, index) in _WATCHED_BY_RUNNERS
            return is_own or table in (endpoints.publications.name, subnets.subnets.name, subnets.networks.name)
    return isinstance(request, r.FromRunner)


def _needs(request: r.AnyRequest) -> list[Role | None]:
    match request:
        case r.Submit(proposal):
            commands = dict.fromkeys([call.command for call in proposal.calls])
            return [Role.WRITER, *(_for_procedure(name, Role.WRITER) for name in commands)]
        case r.Read(query):
            return [_for_procedure(query, Role.READER)]
        case r.Reads(reads):
            return [_for_procedure(query, Role.READER) for query in dict.fromkeys([read.query for read in reads])]
        case r.AwaitGrant():
            return [Role.WRITER]
        case r.OpenRegistry(push=push):
            return [Role.OPERATOR if push else Role.READER]
        case r.Watch(tasks.tasks.name, tasks.serving.name):
            return [Role.READER]
        case r.Watch(table, index=None):  # An index could list sessions' IDs, which are all that it takes to end one.
            return [_WATCHES.get(table)]
    return [_BY_TYPE.get(type(request))]


def _for_procedure(name: str, for_an_apps: Role) -> Role | None:
    return _BY_NAME.get(name) if name.startswith(builtin.PREFIX) else for_an_apps

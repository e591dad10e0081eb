"""Decides whether a remote user or node may make a request.

Each request, command, query and watchable table declares the role that it requires, where it is defined. Whatever
declares none is only for the owner of a manager's data directory, whose local connections are not checked at all.
A user who has prefixes is further limited by `prefixes.py`.
"""

from collections.abc import Mapping
from typing import Any

from statemachine.kernel import View
from statemachine.kernel.app import CombinedApp
from statemachine.kernel.commands import Procedure
from statemachine.kernel.errors import Denied, Removed
from statemachine.kernel.roles import RoleName, resolve_role
from statemachine.kernel.tables import watch_rule
from statemachine.model.cluster import nodes, users
from statemachine.model.cluster.users import Role
from statemachine.model.disks import migration
from statemachine.model.inputs import queries as inputs
from statemachine.protocol.requests import (
    cluster as r,
    files as file_requests,
    inputs as input_requests,
    store as store_requests,
)
from statemachine.replica.api import prefixes
from statemachine.replica.consensus.peers import REMOVED
from transports.link import Identity

_COVERED = {role: {str(other) for other in Role if role.covers(other)} for role in Role}


def role_of(view: View, peer: Identity) -> Role | None:
    """Return a peer's role, or None if the cluster does not know its certificate.

    A runner is a reader. A manager is a writer, because it connects as a client to renew its own process's sessions.
    """
    if peer.role == users.USER:
        user = view.get(users.users, peer.name)
        return user.role if user and user.key == peer.key else None
    if peer.role == users.ANONYMOUS:
        return Role.WRITER
    node = view.get(nodes.nodes, nodes.id_of(peer.name))
    if node is None or node.key != peer.key:
        return None
    if peer.role == nodes.MANAGER:
        return Role.WRITER if (node.role, node.voter) == (peer.role, peer.name) else None
    return Role.READER if peer.role == nodes.RUNNER and not node.leaving else None


def require_role(view: View, peer: Identity) -> Role:
    """Return a peer's role. Raises `Removed` for a removed node, and `Denied` for any other unknown peer."""
    if role := role_of(view, peer):
        return role
    if peer.role == users.USER:
        raise Denied(f"the cluster does not know these credentials for {peer.name}: the user has been removed")
    node = view.get(nodes.nodes, peer.name)
    if view.get(nodes.removed, nodes.id_of(peer.name)) or (node and node.leaving):
        raise Removed(REMOVED)
    raise Denied(f"the cluster has no {peer.role} with this certificate", code="unknown_certificate")


def describe(view: View, peer: Identity | None) -> users.UserInfo:
    """Return what a peer may do. No peer stands for the owner of the data directory, who counts as an admin."""
    if peer and peer.role == users.USER and (user := view.get(users.users, peer.name)):
        return users.describe(user, view.get(users.prefixes, user.name))
    return users.UserInfo("", str(require_role(view, peer) if peer else Role.ADMIN), "")


def check(app: CombinedApp, view: View, peer: Identity, request: r.AnyRequest) -> r.AnyRequest:
    """Raise `Denied` unless the peer may make a request. Return the request to answer, which prefixes may narrow."""
    _check_roles(app, view, peer, request)
    if peer.role == users.USER and (limits := view.get(users.prefixes, peer.name)):
        return prefixes.confine(prefixes.Scope(view, peer, limits), request)
    return request


def _check_roles(app: CombinedApp, view: View, peer: Identity, request: r.AnyRequest) -> None:
    role, is_runner = require_role(view, peer), peer.role == nodes.RUNNER
    for needed in _required_roles(app, view, peer, request):
        if is_runner if needed == "runner" else needed in _COVERED[role]:
            continue
        if is_runner:
            raise Denied("this node is a runner, which may only read.\nRun that on a manager, or with --credentials.")
        if needed in (None, "runner"):
            raise Denied("no user may do that. Run it on a manager, with --data-dir.")
        if needed == "writer":  # Every write begins by opening a client, whatever role its own command needs.
            raise Denied(f"the user {peer.name} has the role {role}, which may only read")
        raise Denied(f"that takes the role {needed}, and the user {peer.name} has the role {role}")


def _required_roles(app: CombinedApp, view: View, peer: Identity, request: r.AnyRequest) -> list[RoleName | None]:
    """Return the roles that this peer needs for a request. None stands for something that no remote peer may do."""
    match request:
        case store_requests.Submit(proposal):
            return [
                request.required_role,
                *_roles_of(app.commands, [call.command for call in proposal.calls], "writer"),
            ]
        case store_requests.Read(query):
            return _roles_of(app.queries, [query], "reader")
        case store_requests.Reads(reads):
            return _roles_of(app.queries, [read.query for read in reads], "reader")
        case store_requests.Watch(table, index, value):
            rule = watch_rule(app.tables[table], index) if table in app.tables else None
            return [rule.role if rule and (value == peer.name or not rule.own_rows) else None]
        case store_requests.WatchTable(table):
            return [app.tables[table]._reader_role if table in app.tables else None]
        case r.ReadVolume() if not migration.may_read(view, peer.name, request.incoming, request.source):
            return [None]
        case input_requests.ListResult(selection=wanted) | input_requests.ReadResult(selection=wanted):
            if not inputs.may_read(view, peer.name, wanted.consumer, wanted.entry, wanted.result, wanted.patterns):
                return [None]
        case file_requests.ReadOwnBlock() | file_requests.UploadRequest() if peer.role == nodes.MANAGER:
            return []
    return [request.required_role]


def _roles_of(
    declared: Mapping[str, Procedure[Any, ..., Any]], names: list[str], default: RoleName
) -> list[RoleName | None]:
    """Return the roles of some commands or queries. One that this node lacks has the default, and is refused later."""
    return [
        declared[name].role if name in declared else resolve_role(name, None, default) for name in dict.fromkeys(names)
    ]

"""What a remote client may ask for. Whatever is not listed here is for the node's owner alone."""

from typing import Any

from statemachine.kernel import blobs, requests
from statemachine.kernel.commands import Procedure
from statemachine.kernel.errors import Denied
from statemachine.kernel.views import View
from statemachine.model import builtin, enrolment, jobs, kv, lapses, listings, locks, nodes, reconciler, sessions, users
from statemachine.model.users import Role
from statemachine.protocol import requests as r
from transports.link import Identity

_PROCEDURES: dict[Role, list[Procedure[Any, ..., Any]]] = {
    Role.READER: [kv.get, nodes.resolve, jobs.resolve, *listings.app.queries.values()],
    Role.WRITER: [
        requests.open_client,
        kv.put,
        kv.delete,
        kv.transact,
        sessions.begin,
        sessions.renew_clients,
        lapses.close,
        locks.acquire,
    ],
    Role.OPERATOR: [blobs.write, reconciler.submit, reconciler.stop, reconciler.remove],
    Role.ADMIN: [enrolment.invite, users.add, users.remove, users.everyone],
}
_WATCHES = {jobs.jobs.name: Role.READER, locks.contenders.name: Role.WRITER, nodes.nodes.name: Role.ADMIN}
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
    ],
    Role.ADMIN: [r.Introduce, r.Certify, r.HandOver, r.RemoveNode],
}

_BY_NAME = {procedure.name: role for role, procedures in _PROCEDURES.items() for procedure in procedures}
_BY_TYPE = {kind: role for role, kinds in _REQUESTS.items() for kind in kinds}


def role_of(view: View, peer: Identity) -> Role | None:
    """A manager that comes as a client is renewing its own process's sessions."""
    if peer.role == nodes.MANAGER:
        node = view.get(nodes.nodes, peer.name)
        return Role.WRITER if node and node.key == peer.key else None
    user = view.get(users.users, peer.name) if peer.role == users.USER else None
    return user.role if user and user.key == peer.key else None


def check(view: View, peer: Identity, request: r.AnyRequest) -> None:
    role = role_of(view, peer)
    if role is None:
        raise Denied(f"the cluster does not know these credentials for {peer.name}: the user has been removed")
    for needed in _needs(request):
        if needed is None:
            raise Denied("no user may do that. Run it on a manager, with --data-dir.")
        if not role.covers(needed):
            raise Denied(f"that takes the role {needed}, and the user {peer.name} has the role {role}")


def _needs(request: r.AnyRequest) -> list[Role | None]:
    match request:
        case r.Submit(proposal):
            return [Role.WRITER, *(_for_procedure(call.command, Role.WRITER) for call in proposal.calls)]
        case r.Read(query):
            return [_for_procedure(query, Role.READER)]
        case r.Watch(table, index=None):  # An index could list sessions' IDs, which are all that it takes to end one.
            return [_WATCHES.get(table)]
    return [_BY_TYPE.get(type(request))]


def _for_procedure(name: str, for_an_apps: Role) -> Role | None:
    return _BY_NAME.get(name) if name.startswith(builtin.PREFIX) else for_an_apps

"""Handles the requests of peers with no valid certificate: joining the cluster, and getting a new certificate."""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from statemachine.kernel import SECOND, App
from statemachine.kernel.batch import Call, Proposal
from statemachine.kernel.errors import Conflict, Demoted, Denied, Removed, Unavailable
from statemachine.model.cluster import join, nodes, roles, rotation, trust, upgrades, users
from statemachine.model.cluster.join import JoinRequest
from statemachine.protocol.join_code import SECRET_BYTES, secret_hash
from statemachine.protocol.requests import cluster as r, store as store_requests
from statemachine.protocol.requests.admission import (
    Admission,
    JoinByCode,
    JoinBySecret,
    Recertify,
    RecertifyUser,
    Subject,
)
from statemachine.replica.api import authorization
from statemachine.replica.config import Host, MemberConfig
from statemachine.replica.consensus.fsm import Store
from statemachine.replica.consensus.peers import DEMOTED, REMOVED
from statemachine.replica.consensus.router import Router
from statemachine.runtime.logs import logger
from transports import certificates
from transports.link import Identity


@dataclass
class Admissions:
    """Checks a joining node, adds it to the cluster, and issues its certificate."""

    config: MemberConfig
    host: Host
    store: Store
    router: Router
    probe: Callable[[r.Probe], Awaitable[str | None]]
    apps: tuple[App, ...]

    async def by_code(self, request: JoinByCode) -> Admission:
        """Admit a node that has a join code, once the cluster has checked that it can reach the node's address."""
        code, join_request = secret_hash(request.secret), request.join_request
        await self.router.barrier()
        for node in join.nodes_at_address(self.store.view, join_request):
            if node.code == code:  # An earlier attempt at this same join, whose directory has been deleted since.
                await self._require_reachable(join_request)
                await self._withdraw(node)
            if node.code == code or node.leaving:
                raise _being_removed(node)
        role = join.check(self.store.view, code, join_request).role  # This raises unless the join code is valid.
        rotation.check_release(self.store.view, join_request.name, request.version)
        if role == nodes.MANAGER:
            upgrades.check_can_manage(self.store.view, join_request.name, request.version)
            self._require_apps(request.apps)
        await self._require_reachable(join_request)
        return await self._enrol(code, join_request, request.subject)

    async def by_shared_secret(self, request: JoinBySecret) -> Admission:
        """Admit a manager that has proved the cluster's secret. It replaces any node that had its address."""
        self._require_apps(request.apps)
        await self.router.barrier()
        assert self.config.static_cluster is not None
        rotation.check_peer_secret(self.store.view, self.config.static_cluster.secret_hash)
        upgrades.check_can_manage(self.store.view, request.join_request.name, request.version)
        for node in join.nodes_at_address(self.store.view, request.join_request):
            await self.router.ask_leader(r.RemoveNode(node.id, force=True))
            raise _being_removed(node)
        if known := self.store.view.get(nodes.nodes, request.join_request.id):
            return await self._enrol(known.code, request.join_request, request.subject)
        code = secret_hash(secrets.token_bytes(SECRET_BYTES))
        await self.router.call(join.invite, code, nodes.MANAGER, 3600 * SECOND, 1)
        return await self._enrol(code, request.join_request, request.subject)

    async def recertify(self, request: Recertify) -> bytes:
        """Issue a new certificate to a known node. Any node may ask for a runner's, which grants the least."""
        subject, node_id = request.subject, nodes.id_of(request.name)
        if not certificates.is_signed(subject.public_key, request.statement(self.config.key), request.signature):
            raise Denied("the request is not signed with the key that is to be certified")
        try:
            await self.router.barrier()
        except Unavailable:
            if request.role != nodes.MANAGER:  # A manager that missed a rotation may be needed for the quorum.
                raise
        view = self.store.view
        node = view.get(nodes.nodes, node_id)
        if view.get(nodes.removed, node_id) or (node and node.leaving):
            raise Removed(REMOVED)
        if node is None or node.key != certificates.public_key_fingerprint(subject.public_key):
            raise Denied("the cluster has no node with that key")
        if nodes.is_outdated(view, request.name) and request.role == nodes.MANAGER:
            raise Demoted(DEMOTED)
        if (request.name, request.role) not in ((node.id, nodes.RUNNER), (node.voter, node.role)):
            raise Denied(f"{node.name} is not a {request.role[:80]}")
        logger.info("issued a certificate", node=node.name)
        return self.host.certify(view, subject.public_key, request.name, request.role, subject.hosts)

    async def recertify_user(self, request: RecertifyUser) -> bytes:
        """Issue a new certificate to a known user. It grants nothing once the user's record is gone."""
        if not certificates.is_signed(request.public_key, request.statement(self.config.key), request.signature):
            raise Denied("the request is not signed with the key that is to be certified")
        peer = Identity(request.name[:200], users.USER, certificates.public_key_fingerprint(request.public_key))
        if authorization.role_of(self.store.view, peer) is None:
            await self.router.barrier()
            authorization.require_role(self.store.view, peer)
        return self.host.certify(self.store.view, request.public_key, peer.name, users.USER, ())

    async def _withdraw(self, node: nodes.Node) -> None:
        """Remove the node of an abandoned join, and give back its use of the join code.

        Both go in one proposal, or a runner's record could be deleted before the use had been given back.
        """
        calls = [Call(command.name, command.pack(node.id)) for command in (roles.begin_removal, join.refund)]
        await self.router.ask_leader(store_requests.Submit(Proposal(calls)))

    def _require_apps(self, joiner_apps: tuple[str, ...]) -> None:
        """Refuse a manager that lacks one of the user's apps, as it would halt or block all of that app's commands."""
        if missing := next((app for app in self.apps if app.name not in joiner_apps), None):
            raise Conflict(
                f"the managers run the app {missing.name!r}, and this node does not.\n"
                "Give it that app, with --app for a daemon, and try again.",
                code="app_missing",
            )

    async def _require_reachable(self, join_request: JoinRequest) -> None:
        if error := await self.probe(r.Probe(join_request.id, join_request.key, join_request.address)):
            raise Conflict(
                f"this node would never be ready, because {error}.\n"
                "Open that port, or give an address that works with --advertise. The join code is still good.",
                code="node_unreachable",
            )

    async def _enrol(self, code: str, join_request: JoinRequest, subject: Subject) -> Admission:
        node = await self.router.call(join.enrol, code, join_request)
        view, config = self.store.view, self.config
        certificate = self.host.certify(view, subject.public_key, node.id, node.role, subject.hosts)
        managers = nodes.manager_addresses(view) | {config.id: config.address}
        issued = config.incarnation, config.current_authority(view), certificate
        return Admission(node.name, node.role, *issued, managers, config.id, trust.current(view))


def _being_removed(node: nodes.Node) -> Unavailable:
    return Unavailable(f"{node.name}, which had this address, is being removed")

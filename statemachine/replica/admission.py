"""Letting a joiner in."""

import secrets

from statemachine.kernel.errors import Unavailable
from statemachine.kernel.transaction import SECOND
from statemachine.model import enrolment, nodes
from statemachine.model.enrolment import Applicant
from statemachine.protocol.join_code import SECRET_BYTES, secret_hash
from statemachine.protocol.requests import Admission, RemoveNode
from statemachine.replica.profile import Profile
from statemachine.replica.router import Router
from statemachine.replica.store import Store


class Admissions:
    def __init__(self, profile: Profile, store: Store, router: Router) -> None:
        self._profile, self._store, self._router = profile, store, router

    async def by_code(self, secret: bytes, applicant: Applicant) -> Admission:
        await self._router.barrier()
        return await self._enrol(secret_hash(secret), applicant)

    async def by_pact(self, applicant: Applicant) -> Admission:
        """For a peer that has proved the cluster's secret. It takes the place of any node that had its address."""
        await self._router.barrier()
        for node in nodes.managers(self._store.view):
            if node.address == applicant.address and node.id != applicant.id:
                await self._router.ask_leader(RemoveNode(node.id))
                raise Unavailable(f"{node.name}, which had this address, is being removed")
        if known := self._store.view.get(nodes.nodes, applicant.id):
            return await self._enrol(known.code, applicant)
        code = secret_hash(secrets.token_bytes(SECRET_BYTES))
        await self._router.call_once(enrolment.invite, code, nodes.MANAGER, 3600 * SECOND, 1)
        await self._router.barrier()
        return await self._enrol(code, applicant)

    async def _enrol(self, code: str, applicant: Applicant) -> Admission:
        enrolment.check(self._store.view, code, applicant)  # Without a good code, a stranger puts nothing in the log.
        node = await self._router.call_once(enrolment.enrol, code, applicant)
        managers = {manager.id: manager.address for manager in nodes.managers(self._store.view) if manager.address}
        return Admission(node.name, self._profile.incarnation, self._profile.authority, managers)

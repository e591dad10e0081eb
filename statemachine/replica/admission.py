"""Letting a joiner in."""

from statemachine.kernel.entries import Call, Proposal, unwrap
from statemachine.model import enrolment, nodes
from statemachine.protocol.join_code import secret_hash
from statemachine.protocol.requests import Admission, Enrol, Submit
from statemachine.replica.profile import Profile
from statemachine.replica.router import Router
from statemachine.replica.store import Store


async def admit(request: Enrol, profile: Profile, store: Store, router: Router) -> Admission:
    arguments = secret_hash(request.secret), request.applicant
    await router.barrier()
    enrolment.check(store.view, *arguments)  # Without a good code, a stranger can put nothing in the log.
    call = Call(enrolment.enrol.name, enrolment.enrol.pack(*arguments))
    (outcome,) = await router.ask_leader(Submit(Proposal([call])))
    node = enrolment.enrol.unpack_result(unwrap(outcome))
    managers = {manager.id: manager.address for manager in nodes.managers(store.view) if manager.address}
    return Admission(node.name, profile.incarnation, profile.authority.key, managers)

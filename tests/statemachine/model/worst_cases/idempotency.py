"""The worst cases of the commands for idempotency keys."""

from statemachine.model import idempotency
from tests.statemachine.model.worst_cases.base import DUE_AT_ONCE, after_a_day, case, given

given(idempotency.claim, "0" * 64, "0" * 64, "nonce")


@case(idempotency.finish)
def the_largest_response(world):
    world.call(idempotency.claim, "key", "request", "nonce")
    return "key", idempotency.Response(200, bytes(idempotency.MAX_RESPONSE))


@case(idempotency.expire)
def old_keys(world):
    for number in range(DUE_AT_ONCE):
        world.call(idempotency.claim, str(number), "request", "nonce")
    return after_a_day(world, idempotency.requests)

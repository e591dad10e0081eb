"""Repeating a write whose outcome is unknown, and telling a caller no more than is known.

The request ID that a caller is given is the writer's, and then a fingerprint of the call. The cluster answers a known
ID from memory, so without that, another write under it would be acknowledged and never made.
"""

import contextlib
import re
from collections.abc import Iterator

from statemachine.client.rpc.connection import Connection
from statemachine.kernel import errors
from statemachine.kernel.batch import Call, Proposal, unwrap
from statemachine.kernel.errors import ClientLapsed, Error, Invalid, OutcomeUnknown, Unavailable
from statemachine.protocol.requests import store as store_requests

_NO_ANSWER = errors.number_of(ClientLapsed), errors.number_of(Unavailable)


async def repeat(connection: Connection, call: Call, fingerprint: str, request_id: str, timeout: float) -> bytes:
    """Send a call under the ID of one whose outcome was unknown. If that one took effect, this gets its result."""
    parts = re.fullmatch(r"(.{1,64})/([0-9]{1,15})/(\w+)", request_id) if isinstance(request_id, str) else None
    if parts is None:
        raise Invalid("`request_id` takes the `request_id` of an OutcomeUnknown")
    if parts[3] != fingerprint:
        raise Invalid(
            "this `request_id` is that of another write, whose outcome is still unknown.\n"
            "Repeat that one, with the same arguments in the same order."
        )
    call.sequence = int(parts[2])
    with keeping_doubt(request_id):
        (outcome,) = await connection.request(store_requests.Submit(Proposal([call], parts[1])), timeout)
        if outcome[0] in _NO_ANSWER:
            unwrap(outcome)
    return unwrap(outcome)


@contextlib.contextmanager
def keeping_doubt(request_id: str | None) -> Iterator[None]:
    """If a write is being repeated, a failure on the way says nothing of its first attempt."""
    try:
        yield
    except Error as error:
        if request_id is None:
            raise
        raise OutcomeUnknown(f"the outcome is still unknown: {error}", request_id) from None


@contextlib.contextmanager
def after_a_change() -> Iterator[None]:
    """For the reads that follow a write. There, `Unavailable` would claim that nothing had changed."""
    try:
        yield
    except Unavailable as error:
        raise OutcomeUnknown(f"the change was made, but what came of it could not be read: {error}") from None

"""Retrying a write whose outcome is unknown, and raising errors that claim no more than is known about a write.

A user's request ID is the writer's ID for the call, followed by a fingerprint of the call. The cluster answers a known
ID with its stored result. Without the fingerprint, a different write under that ID would be acknowledged and never
applied.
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
    """Send a call under the request ID of an earlier attempt. If that attempt took effect, return its result."""
    parts = re.fullmatch(r"(.{1,64})/([0-9]{1,15})/(\w+)", request_id) if isinstance(request_id, str) else None
    if parts is None:
        raise Invalid("`request_id` takes the `request_id` of an OutcomeUnknown")
    if parts[3] != fingerprint:
        raise Invalid(
            "this `request_id` belongs to another write, whose outcome is still unknown.\n"
            "Repeat that one, with the same arguments in the same order.",
            code="request_id_mismatch",
        )
    call.sequence = int(parts[2])
    with unknown_if_retrying(request_id):
        (outcome,) = await connection.request(store_requests.Submit(Proposal([call], parts[1])), timeout)
        if outcome[0] in _NO_ANSWER:
            unwrap(outcome)
    return unwrap(outcome)


@contextlib.contextmanager
def unknown_if_retrying(request_id: str | None) -> Iterator[None]:
    """While a write is being retried, turn any error in the block into `OutcomeUnknown`.

    Such an error says nothing about the first attempt. If `request_id` is None, errors pass unchanged.
    """
    try:
        yield
    except Error as error:
        if request_id is None:
            raise
        raise OutcomeUnknown(f"the outcome is still unknown: {error}", request_id) from None


@contextlib.contextmanager
def after_write() -> Iterator[None]:
    """Turn `Unavailable` into `OutcomeUnknown` for reads after a write, as it would claim that nothing changed."""
    try:
        yield
    except Unavailable as error:
        raise OutcomeUnknown(
            f"the change was made, but its result could not be read: {error}", code="result_unread"
        ) from None

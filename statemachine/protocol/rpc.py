"""A request, and how one is asked."""

import typing
from collections.abc import Callable
from functools import cache
from typing import Any, Generic, TypeVar

import msgspec

from statemachine.kernel import errors
from statemachine.kernel.batch import Outcome, failure, unwrap
from transports.channel import MALFORMED, Channel
from transports.link import LinkClosed

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
_decode_outcome = msgspec.msgpack.Decoder(Outcome).decode


class Request(msgspec.Struct, Generic[T_co], tag="Request", omit_defaults=True):
    """The base of all requests. Each names its own tag, which is sent on the wire and must never change."""


async def ask(channel: Channel, request: Request[T]) -> T:
    """Send a request once. If the link is lost, or the answer can't be read, the outcome is unknown."""
    try:
        reply = await channel.request(request)
    except LinkClosed as error:
        raise errors.OutcomeUnknown(f"the link was lost ({error})") from None
    try:
        answer: T = _answer_decoder(type(request))(unwrap(_decode_outcome(reply)))
    except MALFORMED as error:
        raise errors.OutcomeUnknown(f"this release cannot read the answer ({error}). Upgrade raftctl here") from None
    return answer


async def refuse_requests(_body: msgspec.Raw) -> Outcome:
    """What an end that only asks answers."""
    return failure(errors.Denied("this end of the link answers no requests"))


@cache
def _answer_decoder(kind: Any) -> Callable[[bytes], Any]:
    (answer_type,) = typing.get_args(kind.__orig_bases__[0])
    return msgspec.msgpack.Decoder(answer_type).decode

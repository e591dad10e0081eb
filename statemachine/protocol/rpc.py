"""The base class of requests, and the client side of sending one."""

import contextlib
import typing
from collections.abc import AsyncIterator, Callable
from functools import cache
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from statemachine.kernel import errors
from statemachine.kernel.batch import Outcome, failure, unwrap
from statemachine.kernel.roles import RoleName
from statemachine.runtime.concurrency import running
from transports.channel import MALFORMED, Channel
from transports.link import Link, LinkClosed

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
_decode_outcome = msgspec.msgpack.Decoder(Outcome).decode


class Request(msgspec.Struct, Generic[T_co], tag="Request", omit_defaults=True):
    """The base of all requests. Each names its own tag, which is sent on the wire and must never change."""

    required_role: ClassVar[RoleName | None] = None
    """The role that a remote peer needs. None means that only a manager's owner may make the request."""

    def decode_answer(self, answer: bytes) -> T_co:
        """Decode the answer to this request, as the type that the request's class gives to its base."""
        decoded: T_co = _answer_decoder(type(self))(answer)
        return decoded


class RunnerRequest(Request[T_co], tag="Request"):
    """The base of the requests that a runner makes for its own node, on the link that it opened as that node."""

    required_role = "runner"


async def ask(channel: Channel, request: Request[T], on_part: Callable[[msgspec.Raw], None] | None = None) -> T:
    """Send a request once, and return its answer. `on_part` is called with each part that is sent ahead of that.

    Raises `OutcomeUnknown` if the link is lost or the answer is unreadable.
    """
    try:
        reply = await channel.request(request, on_part)
    except LinkClosed as error:
        raise errors.OutcomeUnknown(f"the link was lost ({error})") from None
    try:
        return request.decode_answer(unwrap(_decode_outcome(reply)))
    except MALFORMED as error:
        raise errors.OutcomeUnknown(
            f"this release cannot read the answer ({error}). Upgrade raftctl here", code="unreadable_answer"
        ) from None


async def refuse_requests(_body: msgspec.Raw) -> Outcome:
    """Refuse a request. This is the handler for an end of a link that only sends requests."""
    return failure(errors.Denied("this end of the link answers no requests"))


@contextlib.asynccontextmanager
async def client_channel(link: Link) -> AsyncIterator[Channel]:
    """Run a channel on a greeted link during the block, to send requests. The peer's own requests are refused."""
    channel = Channel(link)
    async with running(channel.run(refuse_requests)):
        yield channel


@cache
def _answer_decoder(kind: Any) -> Callable[[bytes], Any]:
    (answer_type,) = typing.get_args(kind.__orig_bases__[0])
    return msgspec.msgpack.Decoder(answer_type).decode

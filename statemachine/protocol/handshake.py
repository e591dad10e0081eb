"""The first frame each way on a link: the dialler says what it wants, and the listener welcomes or refuses it."""

import asyncio
from collections.abc import Awaitable, Callable

import msgspec

from statemachine.kernel import errors
from statemachine.kernel.batch import Outcome, failure, unwrap
from statemachine.model.cluster.gateway_preference import GatewayPreference
from statemachine.model.cluster.instances import Instance
from transports.address import Address
from transports.channel import MALFORMED
from transports.link import Link

PROTOCOL = 1
TIMEOUT = 5.0

CLIENT, RENEWALS, OPERATOR = "client", "renewals", "operator"
"""What a client's link is for. A node that takes no more clients still has room for the other two."""


class Busy(errors.Unavailable):
    """The listener cannot take the link now."""


class _AnyHello(msgspec.Struct):
    """What the first frame of every protocol has."""

    protocol: int = PROTOCOL


class Hello(_AnyHello):
    incarnation: str | None = None
    """Given by a manager that wants to speak Raft."""
    runner: str | None = None
    """Given by a node's runner, so that requests for that node can reach it."""
    preference: GatewayPreference = msgspec.field(name="wish", default=GatewayPreference.ANY)
    callback: Address | None = None
    """Given by a manager that calls on a runner, which may not know where it is."""
    purpose: str = CLIENT
    instance: Instance | None = None
    """Given with `incarnation` or `runner`."""
    position: tuple[int, int] = (0, 0)
    """Given with `incarnation`: the manager's term, and the index of its last entry."""


class Welcome(msgspec.Struct):
    authority: bytes
    """The certificate of the cluster's CA. A joiner checks it against its code."""
    incarnation: str = ""
    """A later incarnation's sorts after an earlier one's."""
    managers: tuple[Address, ...] = ()
    """Told only to a peer with a certificate."""
    address: Address | None = None
    """What the listener advertises."""
    redirect: tuple[str, Address] | None = None
    """The gateway that is to serve this runner, if that is another."""
    instance: Instance | None = None
    position: tuple[int, int] = (0, 0)
    """This and the last are as in `Hello`, and are told only to a manager."""


async def greet(link: Link, hello: Hello) -> Welcome:
    """Raises the listener's refusal, or an `OSError`, and then the link is closed."""
    try:
        link.send(msgspec.msgpack.encode(hello))
        async with asyncio.timeout(TIMEOUT):
            reply = msgspec.msgpack.decode(await link.receive(), type=Outcome)
        return msgspec.msgpack.decode(unwrap(reply), type=Welcome)
    except BaseException as error:
        link.close()
        if isinstance(error, MALFORMED):
            raise ConnectionError("the peer is not a raftctl node") from None
        if isinstance(error, errors.Unavailable):
            raise Busy(str(error)) from None
        raise


async def receive(link: Link, admit: Callable[[Hello], Awaitable[Welcome]]) -> Hello | None:
    """The other side of `greet`. `admit` refuses by raising. Returns None unless the dialler was welcomed."""
    try:
        async with asyncio.timeout(TIMEOUT):
            frame = await link.receive()
            try:
                if (protocol := msgspec.msgpack.decode(frame, type=_AnyHello).protocol) != PROTOCOL:
                    raise errors.Denied(f"this node speaks protocol {PROTOCOL}, not {protocol}. Upgrade the older end.")
                hello = msgspec.msgpack.decode(frame, type=Hello)
                link.send(msgspec.msgpack.encode((errors.OK, msgspec.msgpack.encode(await admit(hello)))))
                return hello
            except errors.Error as refusal:
                link.send(msgspec.msgpack.encode(failure(refusal)))
                await link.wait_closed()  # Closing first could discard the refusal.
    except (OSError, *MALFORMED):
        pass
    return None


async def accept_anyone(_: Hello) -> Welcome:
    """For a listener with nothing to tell."""
    return Welcome(b"")

import asyncio

import pytest
from hypothesis import example, given
from msgspec.msgpack import encode

from statemachine import Denied, Error
from statemachine.kernel.errors import OK, Removed
from statemachine.protocol import handshake
from statemachine.protocol.handshake import PROTOCOL, Hello, Welcome, greet, receive
from tests.fuzzing import DEEPLY_NESTED, bad_msgpack
from tests.transports.links import soon
from transports.link import LinkClosed
from transports.memory import MemoryLink

WELCOME = Welcome(b"certificate")
DEEP_FIELD = b"\x81\xa1x" + DEEPLY_NESTED


async def admit(hello):
    if hello.runner == "removed":
        raise Removed("this node was removed")
    return WELCOME


async def meet(hello):
    """What the dialler and the listener each end up with."""
    near, far = MemoryLink.pair()
    return await soon(asyncio.gather(greet(near, hello), receive(far, admit), return_exceptions=True))


async def test_each_side_gets_what_the_other_said():
    assert await meet(Hello(incarnation="first")) == [WELCOME, Hello(incarnation="first")]


@pytest.mark.parametrize(
    ("hello", "error", "message"),
    [(Hello(runner="removed"), Removed, "was removed"), (Hello(PROTOCOL + 1), Denied, "speaks protocol 1, not 2")],
)
async def test_a_refusal_reaches_the_dialler_with_its_kind_and_text(hello, error, message):
    refusal, admitted = await meet(hello)

    assert (type(refusal), admitted) == (error, None)
    assert message in str(refusal)


async def test_a_later_protocol_is_told_to_upgrade_whatever_else_its_hello_holds():
    refusal, _ = await meet({"protocol": PROTOCOL + 1, "wish": ["of", "another", "shape"]})

    assert type(refusal) is Denied and refusal.code == "protocol_mismatch"


async def test_a_field_that_a_later_release_adds_to_its_hello_is_passed_over():
    assert await meet({"protocol": PROTOCOL, "later": True}) == [WELCOME, Hello()]


async def test_neither_side_waits_for_ever_on_a_silent_peer(monkeypatch):
    monkeypatch.setattr(handshake, "TIMEOUT", 0.01)
    dialler, listener = MemoryLink.pair()[0], MemoryLink.pair()[0]

    error, admitted = await soon(
        asyncio.gather(greet(dialler, Hello()), receive(listener, admit), return_exceptions=True)
    )

    assert (type(error), dialler.closed.done(), admitted) == (TimeoutError, True, None)


async def test_a_listener_that_hangs_up_fails_the_greeting():
    near, far = MemoryLink.pair()
    far.close()

    with pytest.raises(LinkClosed):
        await greet(near, Hello())


def after_hearing(frame, side):
    """What `side` makes of a peer that says `frame` and hangs up."""

    async def converse():
        near, far = MemoryLink.pair()
        far.send(frame)
        far.close()
        return await side(near)

    return asyncio.run(converse())


@given(bad_msgpack(encode((OK, encode(WELCOME))), encode((6, b"denied"))))
@example(encode((OK, DEEP_FIELD)))
def test_any_reply_is_a_welcome_a_refusal_or_a_connection_error(frame):
    try:
        welcome = after_hearing(frame, lambda link: greet(link, Hello()))
    except (Error, ConnectionError):
        return
    assert welcome.authority in frame


@given(bad_msgpack(encode(Hello(incarnation="first", runner="node"))))
@example(DEEP_FIELD)
def test_any_first_frame_is_a_hello_of_our_protocol_or_is_turned_away(frame):
    hello = after_hearing(frame, lambda link: receive(link, admit))

    assert hello is None or hello.protocol == PROTOCOL

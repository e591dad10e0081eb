import asyncio
import contextlib

import msgspec
import pytest
from hypothesis import example, given
from msgspec.msgpack import decode, encode

from tests.fuzzing import DEEPLY_NESTED, bad_msgpack
from tests.transports.links import running, soon
from transports import channel
from transports.channel import Channel, Kind
from transports.link import LinkClosed
from transports.memory import MemoryLink


class Handlers:
    """Echoes each request. It holds the request "wait" until it is released, and raises on "crash"."""

    def __init__(self):
        self.waiting, self.released, self.cancelled = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.notices = asyncio.Queue()

    async def answer(self, body):
        if bytes(body) == encode("crash"):
            raise RuntimeError("no answer")
        if bytes(body) == encode("wait"):
            self.waiting.set()
            try:
                await self.released.wait()
            except asyncio.CancelledError:
                self.cancelled.set()
                raise
        return body

    async def hold(self, asker):
        """Send a request that reaches these handlers and stays unanswered."""
        request = asyncio.create_task(asker.request("wait"))
        await soon(self.waiting.wait())
        return request


@contextlib.asynccontextmanager
async def conversation(**far_options):
    near_link, far_link = MemoryLink.pair()
    near, far, desk = Channel(near_link), Channel(far_link, **far_options), Handlers()
    async with running(near.run(Handlers().answer)), running(far.run(desk.answer, desk.notices.put_nowait)):
        yield near, far, desk


async def test_both_ends_can_ask_at_once():
    async with conversation() as (near, far, _):
        replies = await soon(asyncio.gather(near.request("ping"), far.request("pong")))

    assert [decode(reply) for reply in replies] == ["ping", "pong"]


async def test_a_slow_request_holds_up_no_other():
    async with conversation() as (near, _, desk):
        slow = await desk.hold(near)

        assert decode(await soon(near.request("quick"))) == "quick"
        desk.released.set()
        assert decode(await soon(slow)) == "wait"


async def test_notices_arrive_in_order():
    async with conversation() as (near, _, desk):
        for number in range(3):
            near.notify(number)

        assert [decode(await soon(desk.notices.get())) for _ in range(3)] == [0, 1, 2]


async def test_cancelling_a_request_cancels_its_work_and_frees_its_place():
    async with conversation(max_open=1) as (near, _, desk):
        (await desk.hold(near)).cancel()

        await soon(desk.cancelled.wait())
        assert decode(await soon(near.request("next"))) == "next"


async def test_closing_fails_open_and_later_requests_and_cancels_their_work():
    async with conversation() as (near, far, desk):
        request = await desk.hold(near)
        far.link.close()

        with pytest.raises(LinkClosed):
            await soon(request)
        with pytest.raises(LinkClosed):
            await soon(near.request("later"))
        await soon(desk.cancelled.wait())


async def test_abandoning_requests_leaves_the_link_usable():
    async with conversation() as (near, _, desk):
        request = await desk.hold(near)
        near.abandon_requests("the leader changed")

        with pytest.raises(LinkClosed, match="the leader changed"):
            await soon(request)
        assert decode(await soon(near.request("again"))) == "again"


async def test_a_crashed_answer_closes_the_link_instead_of_leaving_the_asker_waiting():
    async with conversation() as (near, far, _):
        with pytest.raises(LinkClosed):
            await soon(near.request("crash"))

        assert "RuntimeError('no answer')" in await far.link.wait_closed()


async def test_too_many_open_requests_close_the_link():
    async with conversation(max_open=2) as (near, far, _):
        await soon(asyncio.gather(*(near.request("wait") for _ in range(3)), return_exceptions=True))

        assert await far.link.wait_closed() == "too many open requests"


async def test_a_request_that_is_answered_at_once_frees_its_place(task_factory):
    asyncio.get_running_loop().set_task_factory(task_factory)
    async with conversation(max_open=1) as (near, _, _):
        assert [decode(await soon(near.request(number))) for number in range(3)] == [0, 1, 2]


async def test_requests_past_the_limit_wait_their_turn_at_the_sender(monkeypatch):
    monkeypatch.setattr(channel, "MAX_OPEN_REQUESTS", 2)
    async with conversation(max_open=2) as (near, _, _):
        replies = await soon(asyncio.gather(*(near.request(number) for number in range(20))))

    assert [decode(reply) for reply in replies] == list(range(20))


async def test_a_reply_or_cancellation_for_no_request_is_ignored():
    async with conversation() as (near, _, _):
        near.link.send(encode((Kind.REPLY, 99, None)))
        near.link.send(encode((Kind.CANCEL, 99, None)))

        assert decode(await soon(near.request("alive"))) == "alive"


@pytest.mark.parametrize(
    "frame",
    [b"", b"\xc1", encode((9, 0, None)), encode((Kind.REQUEST, 0)), b"\x93\x01\x00" + DEEPLY_NESTED],
    ids=["empty", "not msgpack", "unknown kind", "no body", "too deep"],
)
async def test_a_malformed_frame_closes_the_link(frame):
    async with conversation() as (near, far, _):
        near.link.send(frame)

        assert "a malformed frame" in await soon(far.link.wait_closed())


@given(bad_msgpack(*(encode((kind, 7, {"key": [1, "two"]})) for kind in Kind)))
@example(encode((Kind.NOTICE, 0, msgspec.Raw(b"\xdd\xff\xff\xff\xff"))))
def test_no_frame_raises_out_of_the_channel(frame):
    async def why_it_ended():
        _, link = MemoryLink.pair()
        link.deliver(frame)
        asyncio.get_running_loop().call_soon(link.close, "the test ended")
        return await Channel(link).run(Handlers().answer)

    assert asyncio.run(why_it_ended()).startswith(("a malformed frame", "the test ended"))

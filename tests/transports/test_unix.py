import asyncio
import contextlib

import pytest

from tests.transports.links import echo, echoed, running, soon
from transports import stream, unix
from transports.frames import MAX_FRAME


@contextlib.asynccontextmanager
async def dialled(path, handler):
    with unix.bind(path) as listener:
        async with running(unix.serve(listener, handler)):
            with contextlib.closing(await unix.dial(path)) as link:
                yield link


async def test_the_largest_frame_goes_both_ways(tmp_path):
    async with dialled(tmp_path / "socket", echo) as link:
        assert await echoed(link, bytes(MAX_FRAME)) == bytes(MAX_FRAME)


async def test_a_socket_works_at_a_path_too_long_for_a_socket_address(tmp_path):
    path = tmp_path / ("deep" * 40) / "socket"
    path.parent.mkdir()

    async with dialled(path, echo) as link:
        assert await echoed(link, b"hello") == b"hello"
        assert path.is_socket()


async def test_a_dead_listeners_socket_refuses_and_is_replaced(tmp_path):
    path = tmp_path / "socket"
    unix.bind(path).close()

    with pytest.raises(ConnectionRefusedError):
        await unix.dial(path)
    async with dialled(path, echo) as link:
        assert await echoed(link, b"hello") == b"hello"


async def test_a_link_is_closed_when_its_attendant_returns(tmp_path):
    async def say_goodbye(link):
        link.send(b"goodbye")

    async with dialled(tmp_path / "socket", say_goodbye) as link:
        assert await soon(link.receive()) == b"goodbye"
        assert await soon(link.wait_closed()) == "closed by the other end"


async def test_a_peer_that_stops_reading_is_cut_off_and_a_waiting_sender_freed(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "_MAX_BACKLOG", 2**20)
    with unix.bind(tmp_path / "socket"):
        link = await unix.dial(tmp_path / "socket")
        link.send(bytes(MAX_FRAME))
        draining = asyncio.create_task(link.drain())
        await asyncio.sleep(0)
        assert not draining.done()

        link.send(b"one more")

        assert await soon(link.wait_closed()) == "the other end has stopped reading"
        await soon(draining)

import pytest

from tests.transports.links import soon
from transports.frames import MAX_FRAME, FrameError
from transports.link import LinkClosed
from transports.memory import MemoryLink


async def test_what_was_sent_before_closing_arrives_in_order_and_nothing_after():
    near, far = MemoryLink.pair()
    near.send(b"one")
    near.send(b"two")
    near.close()
    near.send(b"too late")

    assert [await soon(far.receive()), await soon(far.receive())] == [b"one", b"two"]
    with pytest.raises(LinkClosed, match="closed by the other end"):
        await soon(far.receive())


async def test_a_reader_gets_the_frames_that_came_before_it_first():
    near, far = MemoryLink.pair()
    near.send(b"greeting")
    near.send(b"early")
    await soon(far.receive())
    read = []

    far.attach(read.append)
    near.send(b"late")
    near.close()
    await soon(far.wait_closed())

    assert read == [b"early", b"late"]


async def test_the_first_reason_for_closing_stands():
    near, _ = MemoryLink.pair()
    near.close("first")
    near.close("second")

    assert await near.wait_closed() == "first"


async def test_the_frame_limit_holds_in_memory_too():
    near, _ = MemoryLink.pair()

    with pytest.raises(FrameError):
        near.send(bytes(MAX_FRAME + 1))


@pytest.mark.parametrize(("count", "size"), [(1025, 1), (9, MAX_FRAME)])
async def test_frames_that_nobody_reads_do_not_pile_up(count, size):
    near, far = MemoryLink.pair()
    for frame in [bytes(size)] * count:
        near.send(frame)
    near.close()

    assert "too many frames" in await soon(far.wait_closed())

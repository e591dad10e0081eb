"""The front end's HTTP/2, against the `h2` library as a strict client, and against frames that are broken."""

import asyncio

import h2.connection
import h2.events
import h2.settings
import hpack
import pytest
from hypothesis import given, settings, strategies as st

from raftctl.api.etcd.transport import exchange, http2
from raftctl.api.etcd.transport.http2 import Code
from tests.raftctl.api.etcd.frames import Wire, echo, frame

REQUEST = [(":method", "POST"), (":scheme", "http"), (":authority", "localhost"), (":path", "/")]
BLOCK = hpack.Encoder().encode(REQUEST)
OPEN = frame(http2.HEADERS, http2.END_HEADERS, 1, BLOCK)


class Client:
    def __init__(self, handler=echo, window=None):
        self.wire, self.h2, self.events = Wire(handler), h2.connection.H2Connection(), []
        self.h2.initiate_connection()
        self.h2.update_settings({h2.settings.SettingCodes.HEADER_TABLE_SIZE: 100})
        if window is not None:
            self.h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: window})

    async def exchange(self, slice_size=2**30, *, acknowledge=True):
        """Pass bytes both ways until neither end has more to say."""
        while True:
            sent = self.h2.data_to_send()
            answer = await self.wire.feed(*(sent[at : at + slice_size] for at in range(0, len(sent), slice_size)))
            if not (sent or answer):
                return
            for event in self.h2.receive_data(answer):
                self.events.append(event)
                if acknowledge and isinstance(event, h2.events.DataReceived):
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)

    def of(self, kind, stream):
        return [event for event in self.events if isinstance(event, kind) and event.stream_id == stream]

    def body(self, stream):
        return b"".join(event.data for event in self.of(h2.events.DataReceived, stream))


@settings(max_examples=40)
@given(
    bodies=st.lists(st.binary(max_size=200), min_size=1, max_size=4),
    window=st.integers(20, 300),
    slice_size=st.integers(7, 400),
    padding=st.none() | st.integers(0, 255),
)
def test_interleaved_requests_get_their_own_answers_however_the_bytes_are_split(bodies, window, slice_size, padding):
    async def story():
        client, streams = Client(window=window), dict(zip(range(1, 99, 2), bodies, strict=False))
        await client.exchange(slice_size)
        for stream in streams:
            client.h2.send_headers(stream, REQUEST, priority_weight=padding or None)
        for half in (slice(50), slice(50, None)):
            for stream, body in streams.items():
                client.h2.send_data(stream, body[half], end_stream=half.stop is None, pad_length=padding)
        await client.exchange(slice_size)

        assert {
            stream: client.body(stream) for stream in streams if client.of(h2.events.StreamEnded, stream)
        } == streams
        await client.wire.hang_up()

    asyncio.run(story())


async def test_headers_may_go_on_in_continuation_frames():
    async def tell(exchange):
        await exchange.respond(200, (), b"%d" % len(exchange.headers[b"long"]))

    client = Client(tell)
    client.h2.send_headers(1, [*REQUEST, ("long", "~" * 11_000)], end_stream=True)
    await client.exchange()

    assert client.body(1) == b"11000"


async def test_a_body_of_many_windows_arrives_and_a_response_waits_for_its_window():
    client, body = Client(), bytes(range(256)) * 80_000
    client.h2.send_headers(1, REQUEST)
    for start in range(0, len(body), 2**14):
        if client.h2.local_flow_control_window(1) < 2**14:
            await client.exchange()
        client.h2.send_data(1, body[start : start + 2**14])
    client.h2.end_stream(1)

    await client.exchange(acknowledge=False)
    assert (len(client.body(1)), client.wire.unsent.used) == (2**16 - 1, len(body) - 2**16 + 1)

    client.h2.increment_flow_control_window(len(body))
    client.h2.increment_flow_control_window(len(body), 1)
    await client.exchange(acknowledge=False)
    assert client.body(1) == body
    await client.wire.hang_up()


async def test_the_same_header_block_means_other_headers_once_the_table_has_changed():
    async def tell(exchange):
        await exchange.respond(200, (), exchange.headers[b"token"])

    client, tokens = Client(tell), ["alice", "alice", "alice", "bob", "bob", "alice"]
    for number, token in enumerate(tokens):
        client.h2.send_headers(2 * number + 1, [*REQUEST, ("token", token)], True)
    await client.exchange()
    assert [client.body(2 * number + 1).decode() for number in range(len(tokens))] == tokens

    wire, encoder = Wire(tell), hpack.Encoder()
    fixed = [hpack.HeaderTuple(":method", "POST"), hpack.HeaderTuple(":path", "/")]
    blocks = [encoder.encode([*fixed, ("token", token)]) for token in ("alice", "alice", "bob", "bob")]
    assert blocks[1] == blocks[3]
    frames = [frame(http2.HEADERS, 0x5, 2 * number + 1, block) for number, block in enumerate(blocks)]
    await wire.feed(http2.PREFACE, *frames[:3])
    assert b"bob" in await wire.feed(frames[3])


async def test_references_to_the_table_count_against_the_limit_on_headers():
    wire, block = Wire(), hpack.Encoder().encode([*REQUEST, ("long", "x" * 3000)])
    await wire.feed(http2.PREFACE, frame(http2.HEADERS, http2.END_HEADERS, 1, block))

    answer = await wire.feed(frame(http2.HEADERS, http2.END_HEADERS, 3, b"\xbe" * 11))

    assert answer == frame(http2.GOAWAY, 0, 0, (1).to_bytes(4) + Code.COMPRESSION_ERROR.to_bytes(4))
    await wire.hang_up()


async def test_a_ping_is_acknowledged_with_the_next_answer_or_else_alone():
    wire, ping, acknowledgement = Wire(), *(frame(http2.PING, flags, 0, b"12345678") for flags in (0, http2.ACK))
    await wire.feed(http2.PREFACE)

    assert (await wire.feed(ping + frame(http2.HEADERS, 0x5, 1, BLOCK))).startswith(acknowledgement)

    written = await wire.feed(ping)
    async with asyncio.timeout(30):
        while not written:
            written = await wire.feed()
    assert written == acknowledgement
    await wire.hang_up()


async def test_a_reset_cancels_the_handler_and_only_an_unstarted_request_is_refused(monkeypatch):
    monkeypatch.setattr("raftctl.api.etcd.transport.connection.CONNECTION_BUDGET", 10_000)
    started, cancelled = [], []

    async def wait(exchange):
        started.append(exchange)
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(exchange)

    client = Client(wait)
    for stream in (1, 3, 5):
        client.h2.send_headers(stream, REQUEST)
    await client.exchange()
    assert (len(started), [each.error_code for each in client.of(h2.events.StreamReset, 5)]) == (
        2,
        [Code.REFUSED_STREAM],
    )

    client.h2.reset_stream(1)
    await client.exchange()
    assert cancelled == started[:1]
    await client.wire.hang_up()


async def test_a_handler_that_fails_resets_its_stream_with_a_code_that_no_client_retries():
    async def fail(_):
        raise RuntimeError

    client = Client(fail)
    client.h2.send_headers(1, REQUEST)
    await client.exchange()

    assert [each.error_code for each in client.of(h2.events.StreamReset, 1)] == [Code.INTERNAL_ERROR]
    assert len(client.wire.faults) == 1


async def test_a_body_past_the_budget_is_dropped_and_its_handler_is_told(monkeypatch):
    monkeypatch.setattr("raftctl.api.etcd.transport.connection.CONNECTION_BUDGET", 30_000)

    async def read(each):
        with pytest.raises(exchange.Overloaded):
            await echo(each)
        await each.respond(429, (), b"")

    client = Client(read)
    client.h2.send_headers(1, REQUEST)
    for _ in range(3):
        client.h2.send_data(1, bytes(10_000))
    await client.exchange()

    assert dict(client.of(h2.events.ResponseReceived, 1)[0].headers)[b":status"] == b"429"
    await client.wire.hang_up()


async def test_a_client_that_does_not_read_is_not_read_from():
    client = Client()
    await client.exchange()
    client.h2.send_headers(1, REQUEST)
    client.h2.send_data(1, b"body", end_stream=True)

    client.wire.connection.pause_writing()
    await client.exchange()
    assert (client.wire.is_reading, client.body(1)) == (False, b"")

    client.wire.connection.resume_writing()
    await client.exchange()
    assert (client.wire.is_reading, client.body(1)) == (True, b"body")


@pytest.mark.parametrize(
    ("frames", "code"),
    [
        (frame(http2.DATA, 0, 1, bytes(2**14 + 1))[:9], Code.FRAME_SIZE_ERROR),
        (frame(http2.PING, 0, 0, b"short"), Code.FRAME_SIZE_ERROR),
        (frame(http2.SETTINGS, 0, 0, b"odd"), Code.FRAME_SIZE_ERROR),
        (frame(http2.DATA, 0, 3, b"idle"), Code.PROTOCOL_ERROR),
        (frame(http2.DATA, http2.PADDED, 1, b"\x09"), Code.PROTOCOL_ERROR),
        (frame(http2.HEADERS, http2.END_HEADERS, 2, BLOCK), Code.PROTOCOL_ERROR),
        (frame(http2.HEADERS, 0, 3, BLOCK) + frame(http2.PING, 0, 0, bytes(8)), Code.PROTOCOL_ERROR),
        (frame(http2.HEADERS, 0, 3, b"") + frame(http2.CONTINUATION, 0, 3, b"") * 100, Code.ENHANCE_YOUR_CALM),
        (frame(http2.HEADERS, http2.END_HEADERS, 3, b"\xff\xff"), Code.COMPRESSION_ERROR),
        (frame(http2.HEADERS, http2.END_HEADERS, 3, b"\xbe" * 2**14), Code.COMPRESSION_ERROR),
        (frame(http2.WINDOW_UPDATE, 0, 0, b"\x7f\xff\xff\xff"), Code.FLOW_CONTROL_ERROR),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
async def test_a_broken_frame_ends_the_connection_and_names_the_last_stream_that_was_started(frames, code):
    wire = Wire()
    await wire.feed(http2.PREFACE + OPEN)

    assert await wire.feed(frames) == frame(http2.GOAWAY, 0, 0, (1).to_bytes(4) + code.to_bytes(4))
    assert wire.is_closed
    await wire.hang_up()


PAYLOADS = st.binary(max_size=12) | st.sampled_from([BLOCK, b"\x00\x04\x00\x00\x00\x01", bytes(3) + b"\x09", bytes(8)])
FRAMES = st.builds(frame, st.integers(0, 10), st.sampled_from([0, 1, 4, 5, 8, 0x2D]), st.integers(0, 5), PAYLOADS)


@settings(max_examples=400)
@given(st.lists(FRAMES | st.binary(max_size=20), max_size=10))
def test_no_bytes_make_the_server_raise_leak_or_send_a_broken_frame(pieces):
    async def story():
        wire = Wire()
        written = await wire.feed(http2.PREFACE + OPEN, *pieces)
        await wire.hang_up()
        while written:
            size = int.from_bytes(written[:3])
            assert written[3] <= http2.WINDOW_UPDATE and 9 + size <= len(written)
            written = written[9 + size :]

    asyncio.run(story())

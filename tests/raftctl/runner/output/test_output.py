"""Rotation, gaps and tails, from a supervisor's capture to a reader's request."""

import asyncio
import contextlib
import os
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from raftctl.runner.output.receipts import ReceiptSender
from raftctl.runner.output.server import OutputServer
from raftctl.runner.output.streams import OutputStream
from raftctl.runner.supervisor import protocol
from raftctl.runner.supervisor.capture import Capture
from statemachine.client.api.logs import TaskNode
from statemachine.model.cluster.nodes import NodeState
from statemachine.protocol.requests.cluster import SHORT_OUTPUT, ReadOutput, ReadShortOutputs
from tests.errors import raises_code

WRITES = st.lists(st.text("ab\n", min_size=1, max_size=40).map(str.encode), max_size=12)
SEGMENT_SIZES = st.integers(1, 12)


@contextlib.contextmanager
def capturing(segment_size):
    """Yield a function that writes output as a payload would, and the stream that a reader sees."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.ExitStack() as stack:
        capture = Capture("stdout", segment_size * protocol.SEGMENTS)
        stack.callback(os.close, capture.pipe)
        stack.callback(os.close, capture.write_end)
        stack.callback(capture.finish)
        yield lambda data: os.write(capture.write_end, data) and capture.pump(), OutputStream(Path(folder), "stdout")


def read_on(stream, offset=0):
    """Return each stored byte from an offset on, by its position in the stream."""
    found = {}
    while (piece := stream.read(offset, 7))[1]:
        found |= enumerate(piece[1], piece[0])
        offset = piece[0] + len(piece[1])
    return found


@given(WRITES, SEGMENT_SIZES)
def test_a_stream_keeps_its_start_and_its_end_within_its_limit(writes, segment_size):
    whole, limit = b"".join(writes), segment_size * protocol.SEGMENTS
    with capturing(segment_size) as (write, stream):
        for data in writes:
            write(data)
        kept = read_on(stream)

    assert kept.items() <= dict(enumerate(whole)).items()
    assert len(kept) == len(whole) if len(whole) <= limit else limit - segment_size < len(kept) <= limit
    head = min(segment_size, len(whole))
    assert list(kept) == [*range(head), *range(len(whole) - len(kept) + head, len(whole))]


@given(WRITES, SEGMENT_SIZES, st.integers(0, 30))
def test_a_tail_is_the_last_lines_or_else_shows_the_gap(writes, segment_size, lines):
    whole = b"".join(writes)
    wanted = len(whole) - len(b"".join(whole.splitlines(keepends=True)[-lines:] if lines else []))
    with capturing(segment_size) as (write, stream):
        for data in writes:
            write(data)
        start, kept = stream.start_of_last(lines), read_on(stream)

    if all(position in kept for position in range(max(0, wanted - 1), len(whole))) or not lines:
        assert start == wanted
    else:
        assert start == min(set(range(len(whole))) - set(kept))


def test_a_reader_that_keeps_up_misses_nothing_to_rotation():
    seen = {}
    with capturing(4) as (write, stream):
        for number in range(100):
            write(b"%d\n" % number)
            seen |= read_on(stream, len(seen))

    assert bytes(seen.values()).split() == [b"%d" % number for number in range(100)]


async def test_a_reader_is_told_how_much_was_cut_and_where(host, state_store, tmp_path):
    state_store.add({"t1": 0})
    ending = await host.attempt(["head", "-c", "1000", "/dev/zero"], output_limit=80).run()
    state_store.end(ending, has_stdout=True, has_files=False)

    piece = await OutputServer(tmp_path, state_store, ReceiptSender(state_store)).read_output(
        ReadOutput("node", "t1", "stdout", 10, False)
    )

    assert (piece.offset, piece.skipped, piece.ended) == (930, 920, False)


@pytest.mark.parametrize(
    ("size", "fate", "is_sent"),
    [
        (0, "ended", True),
        (SHORT_OUTPUT, "ended", True),
        (SHORT_OUTPUT + 1, "ended", False),
        (1000, "cut", False),
        (10, "unrecorded", False),
        (10, "collected", False),
    ],
)
async def test_a_short_output_is_sent_and_counts_as_read_only_if_it_is_whole(host, state_store, size, fate, is_sent):
    state_store.add({"t1": 0})
    limit = 80 if fate == "cut" else 2**20
    ending = await host.attempt(["head", "-c", str(size), "/dev/zero"], output_limit=limit).run()
    if fate != "unrecorded":
        state_store.end(ending, has_stdout=True, has_files=False)
        state_store.settle(["t1"], 1)
    state_store.collect(["t1"] * (fate == "collected"), "because of its age")
    server = OutputServer(host.directory.path.parent, state_store, ReceiptSender(state_store))

    found = await server.read_short_outputs(ReadShortOutputs("node", ("unknown", "../t1", "t1"), "stdout"))

    state_store.flush()
    assert found == ({"t1": bytes(size)} if is_sent else {})
    assert state_store.without_unread_output(["t1"]) == list(found)


def test_output_that_was_collected_is_named_as_missing_with_the_reason(state_store, tmp_path):
    state_store.add({"t1": 0})
    state_store.collect(["t1"], "because of its age")

    with raises_code("task_output_deleted", "because of its age"):
        asyncio.run(
            OutputServer(tmp_path, state_store, ReceiptSender(state_store)).read_output(
                ReadOutput("node", "t1", "stdout", 0, False)
            )
        )


@pytest.mark.parametrize(("tail", "lines"), [(None, 2**18), (2, 2)])
async def test_a_reader_that_does_not_follow_gets_only_what_was_there(state_store, tmp_path, monkeypatch, tail, lines):
    class Caller:
        task, node, node_state, is_live = "t1", "node", NodeState.READY, True
        request = OutputServer(tmp_path, state_store, ReceiptSender(state_store)).read_output

        async def read(self, *_):
            return self

    def read_after_more_is_written(*arguments, read=OutputStream.read):
        with (tmp_path / "t1/stdout.0").open("ab") as file:
            file.write(next(later, b""))
        return read(*arguments)

    later = iter([b"later\n"] * 10)
    state_store.add({"t1": 0})
    (tmp_path / "t1").mkdir()
    (tmp_path / "t1/stdout.0").write_bytes(b"early\n" * 2**18)
    monkeypatch.setattr(OutputStream, "read", read_after_more_is_written)

    pieces = TaskNode(Caller(), "t1", patient=False).stream("stdout", follow=False, tail=tail, on_cut=None)

    assert Counter(b"".join([piece async for piece in pieces]).split()) == {b"early": lines}

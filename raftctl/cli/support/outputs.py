"""Fetches tasks' output from their nodes, and prints it in slot order."""

import asyncio
import contextlib
import os
import sys
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import chain, count, takewhile
from typing import BinaryIO, Self

import statemachine as sm
from raftctl.cli.support import printing
from raftctl.cli.support.progress import ProgressBar
from statemachine.client.api.logs import NodeQueues, Stream
from statemachine.runtime import files

_PREFIXED_AT_ONCE = 2**14
"""The bytes of output that get their prefixes together. Short lines and a long item multiply their size."""
_ASKED_AT_ONCE = 128
_HELD_IN_MEMORY, _WRITTEN_AT_ONCE = 2**22, 2**16

_Piece = bytes | tuple[int, int]
"""A piece of output, or its offset and its size in the temporary file."""


async def write(file: BinaryIO, data: bytes) -> None:
    """Write all of `data` to `file` on a thread, so that a slow reader does not block the event loop."""

    def write_all() -> None:
        view = memoryview(data)
        while view:
            view = view[os.write(file.fileno(), view) :]

    await asyncio.to_thread(write_all)


async def with_prefix(task: sm.TaskInfo, pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Put the task's slot and item before each line of its output, and end its last line if that is unfinished."""
    label = (f"[{task.slot}] " if task.item is None else f"[{task.slot} {printing.escaped(task.item)}] ").encode()
    is_at_line_start = True
    async for data in pieces:
        for start in range(0, len(data), _PREFIXED_AT_ONCE):
            part = data[start : start + _PREFIXED_AT_ONCE]
            yield label * is_at_line_start + part[:-1].replace(b"\n", b"\n" + label) + part[-1:]
            is_at_line_start = part.endswith(b"\n")
    if not is_at_line_start:
        yield b"\n"


def wait_announcer(say: Callable[[str], object]) -> Callable[[str, str], None]:
    """Return an `on_wait` callback for `jobs.output`, which says once of each node that its output is waited for."""
    announced = set[str]()

    def announce(node: str, state: str) -> None:
        if node not in announced:
            announced.add(node)
            say(f"Waiting for output from node {node}, which is {state}.")

    return announce


class Outputs:
    """Fetches the output of each task that is added, and prints it in slot order.

    A node's tasks are first asked for together, which gives the short outputs, and the others are then read one by one.
    Output that cannot be printed yet waits in memory, or in a temporary file if there is much of it. Afterwards,
    `complete` says whether none was missing.
    """

    def __init__(
        self,
        cluster: sm.AsyncCluster,
        stream: Stream,
        *,
        patient: bool = False,
        tail: int | None = None,
        as_json: bool = False,
        prefix: bool = False,
        bar: ProgressBar | None = None,
    ) -> None:
        self._cluster, self._stream, self._patient, self._as_json = cluster, stream, patient, as_json
        self._bar, self._tail, self._prefix = bar or ProgressBar(), tail, prefix
        self._on_wait = wait_announcer(self._bar.say)
        self.complete = True
        self._unreachable: dict[str | None, sm.OutputMissing] = {}
        """The error for each node that was unreachable.

        These nodes are not asked again, as each task would cost a timeout. With `patient`, none is recorded.
        """
        self._fetched: dict[int, tuple[int, list[_Piece]]] = {}
        """For each position that has not been printed, its slot and its pieces."""
        self._in_memory = 0
        self._unasked: dict[str | None, deque[sm.TaskInfo]] = {}
        """For each node whose short outputs are being fetched, the tasks that it has yet to be asked for."""
        self._positions: dict[str, int] = {}
        """The position of each task of `add_in_order`, by its ID. Any other task's position is its slot."""
        self._next_position = 0
        self._printing = asyncio.Lock()
        self._group = asyncio.TaskGroup()
        self._one_by_one = NodeQueues(self._group, self._take)

    async def __aenter__(self) -> Self:
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 - closed on exit
        await self._group.__aenter__()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: None) -> None:
        with self._spool:
            try:
                await self._group.__aexit__(kind, error, trace)
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            if error is None:
                await self._finish()

    def add(self, task: sm.TaskInfo) -> None:
        if self._tail is not None:
            self._one_by_one.add(task)
        elif task.node in self._unasked:
            self._unasked[task.node].append(task)
        else:
            self._unasked[task.node] = deque([task])
            self._group.create_task(self._take_short(task.node))

    def add_in_order(self, tasks: list[sm.TaskInfo]) -> None:
        """Add all the tasks that are to be printed. Unlike with `add`, a slot may have several or none."""
        for position, task in enumerate(tasks):
            self._positions[task.id] = position
            self.add(task)

    async def _take_short(self, node: str | None) -> None:
        queue = self._unasked[node]
        while batch := [queue.popleft() for _ in range(min(len(queue), _ASKED_AT_ONCE))]:
            found = {} if node in self._unreachable else await self._cluster.jobs.short_outputs(batch, self._stream)
            for task in batch:
                if task.id in found:
                    pieces = [self._hold(data) async for data in self._labelled(task, _only(found[task.id]))]
                    self._fetched[self._positions.get(task.id, task.slot)] = task.slot, pieces
                else:
                    self._one_by_one.add(task)
            await self._print_due()
        del self._unasked[node]

    async def _take(self, task: sm.TaskInfo) -> None:
        position = self._positions.get(task.id, task.slot)
        self._fetched[position] = task.slot, await self._fetch(task, position)
        await self._print_due()

    async def _print_due(self) -> None:
        """Print the slots that are next. A position stays the next one until all that is before it has been written."""
        if not self._as_json and not self._printing.locked():
            async with self._printing:
                while due := list(takewhile(self._fetched.__contains__, count(self._next_position))):
                    await self._print(due)
                    self._next_position += len(due)

    async def _fetch(self, task: sm.TaskInfo, position: int) -> list[_Piece]:
        """Print a task's output if it is next. Otherwise hold it, and return its pieces."""
        pieces: list[_Piece] = []
        missing: sm.Error | None = self._unreachable.get(task.node)
        try:
            if missing is None:
                output = self._cluster.jobs.output(
                    task.id, self._stream, patient=self._patient, tail=self._tail, on_wait=self._on_wait
                )
                async for data in self._labelled(task, output):
                    if position == self._next_position and not (pieces or self._as_json):
                        await self._show([data])
                    else:
                        pieces.append(self._hold(data))
        except (sm.OutputMissing, sm.NotFound) as error:
            missing = error
            if isinstance(error, sm.OutputMissing) and error.with_node and not self._patient:
                self._unreachable[task.node] = error
        if missing:
            self.complete = False
            self._bar.error(f"output of slot {task.slot} is missing: {missing}", sm.OutputMissing.code)
        return pieces

    def _labelled(self, task: sm.TaskInfo, output: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        return with_prefix(task, output) if self._prefix else output

    def _hold(self, data: bytes) -> _Piece:
        if self._in_memory + len(data) <= _HELD_IN_MEMORY:
            self._in_memory += len(data)
            return data
        offset = self._spool.seek(0, os.SEEK_END)
        self._spool.write(data)
        self._spool.flush()
        return offset, len(data)

    def _read(self, position: int) -> Iterator[bytes]:
        for piece in self._fetched.pop(position)[1]:
            if isinstance(piece, bytes):
                self._in_memory -= len(piece)
                yield piece
            else:
                yield files.read_at(self._spool, *piece)

    async def _print(self, positions: Iterable[int]) -> None:
        await self._show(_joined(chain.from_iterable(map(self._read, positions))))

    async def _show(self, pieces: Iterable[bytes]) -> None:
        with self._bar.paused() if sys.stdout.isatty() else contextlib.nullcontext():
            for data in pieces:
                await write(sys.stdout.buffer, data)
                self._bar.mid_line = sys.stdout.isatty() and not data.endswith(b"\n")

    async def _finish(self) -> None:
        slots = {position: slot for position, (slot, _) in sorted(self._fetched.items())}
        if self._as_json:
            texts = ((slot, b"".join(self._read(at)).decode(errors="replace")) for at, slot in slots.items())
            printing.json([{"slot": slot, self._stream: text} for slot, text in texts])
        else:
            await self._print(slots)


async def _only(data: bytes) -> AsyncIterator[bytes]:
    yield data


def _joined(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Join short pieces, because each write has to wake a thread."""
    pending = bytearray()
    for data in pieces:
        pending += data
        if len(pending) >= _WRITTEN_AT_ONCE:
            yield bytes(pending)
            pending.clear()
    if pending:
        yield bytes(pending)

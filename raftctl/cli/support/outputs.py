"""Fetches tasks' output from their nodes, and prints it in slot order."""

import asyncio
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import BinaryIO, Self

import statemachine as sm
from raftctl.cli.support import printing
from raftctl.cli.support.progress import ProgressBar
from statemachine.client.api.logs import NodeQueues, Stream


async def write(file: BinaryIO, data: bytes) -> None:
    """Write all of `data` to `file` on a thread, so that a slow reader does not block the event loop."""

    def write_all() -> None:
        view = memoryview(data)
        while view:
            view = view[os.write(file.fileno(), view) :]

    await asyncio.to_thread(write_all)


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

    Output that cannot be printed yet waits in a temporary file. Afterwards, `complete` says whether none was missing.
    """

    def __init__(
        self,
        cluster: sm.AsyncCluster,
        stream: Stream,
        *,
        patient: bool = False,
        tail: int | None = None,
        as_json: bool = False,
        bar: ProgressBar | None = None,
    ) -> None:
        self._cluster, self._stream, self._patient, self._as_json = cluster, stream, patient, as_json
        self._bar, self._tail = bar or ProgressBar(), tail
        self._on_wait = wait_announcer(self._bar.say)
        self.complete = True
        self._unreachable: dict[str | None, sm.OutputMissing] = {}
        """The error for each node that was unreachable.

        These nodes are not asked again, as each task would cost a timeout. With `patient`, none is recorded.
        """
        self._fetched: dict[int, list[tuple[int, int]]] = {}
        """For each slot that has not been printed, the offset and size of its pieces in the temporary file."""
        self._next_slot = 0
        self._printing = asyncio.Lock()
        self._group = asyncio.TaskGroup()
        self.add = NodeQueues(self._group, self._take).add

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

    async def _take(self, task: sm.TaskInfo) -> None:
        self._fetched[task.slot] = await self._spool_output(task)
        if not self._as_json and not self._printing.locked():
            async with self._printing:
                while self._next_slot in self._fetched:
                    await self._print(self._next_slot)
                    self._next_slot += 1

    async def _spool_output(self, task: sm.TaskInfo) -> list[tuple[int, int]]:
        pieces: list[tuple[int, int]] = []
        missing: sm.Error | None = self._unreachable.get(task.node)
        try:
            if missing is None:
                async for data in self._cluster.jobs.output(
                    task.id, self._stream, patient=self._patient, tail=self._tail, on_wait=self._on_wait
                ):
                    pieces.append((self._spool.tell(), len(data)))
                    self._spool.write(data)
                    self._spool.flush()
        except (sm.OutputMissing, sm.NotFound) as error:
            missing = error
            if isinstance(error, sm.OutputMissing) and error.with_node and not self._patient:
                self._unreachable[task.node] = error
        if missing:
            self.complete = False
            self._bar.error(f"output of slot {task.slot} is missing: {missing}", sm.OutputMissing.code)
        return pieces

    def _read(self, slot: int) -> Iterator[bytes]:
        return (os.pread(self._spool.fileno(), size, offset) for offset, size in self._fetched.pop(slot))

    async def _print(self, slot: int) -> None:
        with self._bar.paused() if sys.stdout.isatty() else contextlib.nullcontext():
            for data in self._read(slot):
                await write(sys.stdout.buffer, data)
                self._bar.mid_line = sys.stdout.isatty() and not data.endswith(b"\n")

    async def _finish(self) -> None:
        slots = sorted(self._fetched)
        if self._as_json:
            printing.json([{"slot": n, self._stream: b"".join(self._read(n)).decode(errors="replace")} for n in slots])
        else:
            for slot in slots:
                await self._print(slot)

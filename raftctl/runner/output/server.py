"""Answers readers of what this node's tasks have written."""

import asyncio
from functools import lru_cache
from pathlib import Path

from raftctl.runner.output.results import ResultFiles
from raftctl.runner.output.streams import OutputStream
from raftctl.runner.state import StateStore, TaskRow
from raftctl.runner.supervisor import protocol
from raftctl.runner.task_directory import TaskDirectory
from statemachine.kernel.errors import NotFound
from statemachine.protocol.requests.cluster import Files, Output, ReadFiles, ReadOutput
from statemachine.runtime.concurrency import off_loop

_CHUNK = 2**20
_FOLLOW_POLLS, _FOLLOW_PAUSE = 20, 0.025


class OutputServer:
    def __init__(self, root: Path, store: StateStore) -> None:
        self._root, self._store = root, store
        self._results = lru_cache(maxsize=8)(self._list_results)

    async def read_output(self, request: ReadOutput) -> Output:
        name = protocol.sidecar_stream(request.sidecar) if request.sidecar else request.stream
        row, offset = await self._row(request.task, request.is_live), max(0, request.offset)
        directory = TaskDirectory(self._root / request.task)
        stream = OutputStream(directory.path, name)
        written = stream.end() if row else 0
        if row and request.tail is not None:
            offset = await off_loop(stream.start_of_last, request.tail, written)
        for polls_left in reversed(range(_FOLLOW_POLLS if request.wait else 1)):
            row = await self._row(request.task, request.is_live)
            start, data = stream.read(offset, _CHUNK) if row else (offset, b"")
            if data or (row and row.ending) or not polls_left:
                break
            await asyncio.sleep(_FOLLOW_PAUSE)
        if row is None or row.ending is None:
            return Output(data, start, start - offset, ended=False, written=written)
        rest = directory.final_state()
        size = rest.sizes.get(name, 0) if rest else None
        start = start if data else max(offset, size or 0)
        ended = not data or start + len(data) == size
        if ended and name == "stdout" and request.tail is None:
            self._store.note_read(request.task)
        return Output(data, start, start - offset, ended)

    async def sync_results(self, task: str) -> bool:
        """Make an ended task's result files durable, and return whether its job asks for any."""
        launch = TaskDirectory(self._root / task).launch()
        if launch and launch.outputs:
            await off_loop(lambda: self._results(task).sync())
        return bool(launch and launch.outputs)

    async def read_files(self, request: ReadFiles) -> Files:
        if (row := await self._row(request.task, is_live=False)) is None or row.ending is None:
            raise NotFound("it has not ended on its node")
        page = await off_loop(lambda: self._results(request.task).page(*request.start))
        if page.resume is None:
            self._store.note_read(request.task, "files")
        return page

    def _list_results(self, task: str) -> ResultFiles:
        directory = TaskDirectory(self._root / task)
        if (launch := directory.launch()) is None:
            raise NotFound("its node has no files of it")
        if launch.user:  # This link is the daemon's, out of that user's reach.
            return ResultFiles(directory.shared_work(), launch.outputs, launch.user.uid)
        return ResultFiles(directory.work, launch.outputs, None)

    async def _row(self, task: str, is_live: bool) -> TaskRow | None:
        """A live task may not have reached this node yet."""
        row = await self._store.look_up(task)
        if row is None and not is_live:
            raise NotFound("its node has no record of it")
        if row and row.collected:
            raise NotFound(f"its node has deleted it, {row.collected}")
        return row

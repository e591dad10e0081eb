"""Reads ended tasks' result files from their nodes: their names, one file, or all of a job's as a tar archive."""

import os
import tarfile
from collections.abc import AsyncGenerator, AsyncIterable

import statemachine as sm
from statemachine.client.api.logs import TaskNode
from statemachine.client.rpc.client import Caller
from statemachine.model.jobs.spec import stays_inside
from statemachine.protocol.requests.cluster import FileListing, FilePiece, ListFiles, ReadFile

_PAGE = 1000


async def list_files(caller: Caller, task: str, start: int = 0, limit: int = _PAGE) -> FileListing:
    """Return a page of a task's result files. Raises `OutputMissing` unless it has ended and its node has them."""
    node, node_id, task_id = await _locate(caller, task)
    return await node.ask(ListFiles(node_id, task_id, start, limit))


async def read_file(caller: Caller, task: str, path: bytes) -> AsyncGenerator[bytes, None]:
    async for piece in _pieces(*await _locate(caller, task), path):
        yield piece.data


async def archive(caller: Caller, tasks: AsyncIterable[sm.TaskInfo]) -> AsyncGenerator[bytes, None]:
    """Yield a tar archive with each task's files in a folder that is named for its slot. Raises if any is missing."""
    async for task in tasks:
        if task.state == "lost":
            raise sm.OutputMissing(f"the task of slot {task.slot} was lost: {task.reason}")
        if task.pid is None:
            continue
        node, node_id, task_id = await _locate(caller, task.id)
        start: int | None = 0
        while start is not None:
            listing = await node.ask(ListFiles(node_id, task_id, start, _PAGE))
            if listing.refused:
                raise sm.OutputMissing(f"slot {task.slot}: {listing.refused[0]}")
            for path, size in listing.files:
                async for chunk in _member(task, path, size, _pieces(node, node_id, task_id, path)):
                    yield chunk
            start = listing.resume
    yield bytes(2 * tarfile.BLOCKSIZE)


async def _member(
    task: sm.TaskInfo, path: bytes, size: int, pieces: AsyncIterable[FilePiece]
) -> AsyncGenerator[bytes, None]:
    """Yield one file of an archive. Its path and size come from a node, and so are not trusted."""
    if not stays_inside(name := os.fsdecode(path)):
        raise sm.OutputMissing(f"{name[:200]!a} would be outside the folder of slot {task.slot}")
    member, left, is_first = tarfile.TarInfo(f"{task.slot}/{name}"), size, True
    member.size, member.mtime = size, int(task.ended_at.timestamp()) if task.ended_at else 0
    async for piece in pieces:
        if is_first:
            member.mode, is_first = 0o755 if piece.executable else 0o644, False
            yield member.tobuf()
        if (left := left - len(piece.data)) < 0:
            break
        yield piece.data
    if left:
        raise sm.OutputMissing(f"{member.name[:200]!a} changed while it was read")
    yield bytes(-size % tarfile.BLOCKSIZE)


async def _locate(caller: Caller, task: str) -> tuple[TaskNode, str, str]:
    node = TaskNode(caller, task, patient=False)
    location = await node.locate()
    if location.node is None or location.is_live:
        raise sm.OutputMissing("a task has result files only once it has run and ended")
    return node, location.node, location.task


async def _pieces(node: TaskNode, node_id: str, task: str, path: bytes) -> AsyncGenerator[FilePiece, None]:
    offset = 0
    while True:
        yield (piece := await node.ask(ReadFile(node_id, task, path, offset)))
        if piece.is_last or not piece.data:
            return
        offset += len(piece.data)

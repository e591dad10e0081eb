"""Writes a job's shipped files, folders and links into a task's working directory."""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from raftctl.runner.task_directory import MAX_DEPTH
from statemachine.kernel.errors import Invalid, TooLarge
from statemachine.model.jobs.spec import ShippedFile, stays_inside
from statemachine.runtime.concurrency import off_loop

_SMALL_WRITE = 2**16


async def write(files: Sequence[ShippedFile], work: Path, read_chunk: Callable[[str], Awaitable[bytes]]) -> None:
    """Create the shipped files in `work`, which is empty and which only the daemon can write to.

    Nothing is written through a link, whatever the spec holds. Every folder and file is created before the first link,
    so each link's parents are real folders, and a link that has the name of one of them fails. That also holds on a
    file system that ignores letter case, where two paths that the cluster found different may be the same.
    """
    for shipped in files:
        if not stays_inside(shipped.path):
            raise Invalid("a shipped path leaves the task's directory")
        if shipped.path.count("/") > MAX_DEPTH:
            raise TooLarge("a shipped path is nested too deeply")
        path = work / shipped.path
        (path if shipped.is_folder else path.parent).mkdir(parents=True, exist_ok=True)
        if shipped.is_regular:
            await _write_file(shipped, path, read_chunk)
    for shipped in files:
        if shipped.link is not None:
            (work / shipped.path).symlink_to(shipped.link)


async def _write_file(shipped: ShippedFile, path: Path, read_chunk: Callable[[str], Awaitable[bytes]]) -> None:
    with path.open("xb") as file:
        for address in shipped.chunks:
            chunk = await read_chunk(address)
            if len(chunk) > _SMALL_WRITE:  # The kernel makes a writer wait while a slow disk catches up.
                await off_loop(file.write, chunk)
            else:
                file.write(chunk)
    path.chmod(0o755 if shipped.executable else 0o644)

"""Lists and reads a task's result files. No link is followed, so nothing outside its working directory is read."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from raftctl.runner.linux import libc
from raftctl.runner.task_directory import walk
from statemachine.kernel.errors import NotFound
from statemachine.protocol.requests.cluster import FileListing, FilePiece, Files
from statemachine.protocol.requests.inputs import ResultFile

MAX_FILES = 100_000
_PAGE_BYTES = 2**20
_PIECE_OVERHEAD = 4096
_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def matches(pattern: str, path: str) -> bool:
    """Return whether a path, or one of its parent folders, matches a glob pattern.

    `*` matches within one name, and `**` matches any number of folders.
    """
    names, reached = path.split("/"), {0}
    for part in pattern.split("/"):
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        elif not (reached := {at + 1 for at in reached if at < len(names) and fnmatchcase(names[at], part)}):
            return False
    return True


@contextlib.contextmanager
def open_result(work: Path, path: str, owner: int | None) -> Iterator[int]:
    """Open a file in a working directory. Raise `OSError` for a link, a special file, or one that is not `owner`'s."""
    with contextlib.ExitStack() as opened:
        opened.callback(os.close, at := os.open(work, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
        for name in path.split("/"):
            mode = os.stat(name, dir_fd=at, follow_symlinks=False).st_mode
            if name == ".." or not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
                raise OSError(0, "is a link" if stat.S_ISLNK(mode) else "is not a regular file")
            opened.callback(os.close, at := os.open(name, _READ_FLAGS, dir_fd=at))
        if owner not in (None, os.fstat(at).st_uid):
            raise OSError(0, "belongs to another user than the task's")
        yield at


class ResultFiles:
    """The files in a task's working directory that match its job's output patterns.

    With an `owner`, only that user's files are read, because the task may have made hard links to files that it is not
    allowed to read.
    """

    def __init__(self, work: Path, patterns: Sequence[str], owner: int | None) -> None:
        self._work, self._owner = work, owner
        self._paths: list[str] = []
        self._refused: list[str] = []
        if work.is_symlink():
            self._refused.append("its working directory is a link")
            return
        for folder, folders, names in walk(self._work, self._note_unlistable):
            folders.sort()
            links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
            found = (os.path.relpath(os.path.join(folder, name), self._work) for name in sorted(names + links))
            self._paths += (path for path in found if any(matches(pattern, path) for pattern in patterns))
            if len(self._paths) > MAX_FILES:
                del self._paths[MAX_FILES:]
                self._refused.append(f"it has more than the limit of {MAX_FILES:,} result files")
                break

    def page(self, number: int, offset: int) -> Files:
        """Return the page of file contents that begins at this offset in the file with this index."""
        page, room = Files([], self._refused[:10] if (number, offset) == (0, 0) else [], None), _PAGE_BYTES
        while number < len(self._paths) and room > 0:
            try:
                page.pieces.append(piece := self._read(self._paths[number], offset, room))
            except OSError as error:
                page.refused.append(f"{self._paths[number]!a} {error.strerror}")
                number, offset = number + 1, 0
            else:
                room -= len(piece.data)
                number, offset = (number + 1, 0) if piece.is_last else (number, offset + len(piece.data))
            room -= _PIECE_OVERHEAD
        page.resume = (number, offset) if number < len(self._paths) else None
        return page

    def listing(self, start: int, limit: int) -> FileListing:
        """Return the paths and sizes of up to `limit` files, beginning with the file that has the index `start`."""
        resume = start + limit if start + limit < len(self._paths) else None
        found = FileListing([], [] if start else self._refused[:10], resume)
        for path in self._paths[start : start + limit]:
            try:
                with open_result(self._work, path, self._owner) as at:
                    found.files.append((os.fsencode(path), os.fstat(at).st_size))
            except OSError as error:
                found.refused.append(f"{path!a} {error.strerror}")
        return found

    def piece(self, path: str, offset: int) -> FilePiece:
        """Return a piece of one file. Raise `NotFound` unless it is one of the results, and can be read."""
        if path not in self._paths:
            raise NotFound(f"it has no result file {path[:200]!a}", code="no_such_file")
        try:
            return self._read(path, offset, _PAGE_BYTES)
        except OSError as error:
            raise NotFound(f"{path[:200]!a} {error.strerror}", code="no_such_file") from None

    @property
    def incomplete(self) -> str | None:
        """Why some result files could not be listed, or None if all were."""
        return self._refused[0] if self._refused else None

    def checksums(self) -> Iterator[ResultFile]:
        """Read each file, and yield its size and checksum, or else why it cannot be read."""
        for path in self._paths:
            try:
                with open_result(self._work, path, self._owner) as at, open(at, "rb", closefd=False) as file:
                    digest, is_executable = hashlib.file_digest(file, "sha256"), os.fstat(at).st_mode & stat.S_IXUSR
                    yield ResultFile(os.fsencode(path), file.tell(), digest.hexdigest(), bool(is_executable))
            except OSError as error:
                yield ResultFile(os.fsencode(path), 0, "", False, error.strerror or "cannot be read")

    def _read(self, path: str, offset: int, size: int) -> FilePiece:
        with open_result(self._work, path, self._owner) as at:
            found, data = os.fstat(at), os.pread(at, size, offset)
            is_last = not data or offset + len(data) >= found.st_size
            return FilePiece(os.fsencode(path), offset, data, is_last, bool(found.st_mode & stat.S_IXUSR))

    def _note_unlistable(self, error: OSError) -> None:
        self._refused.append(f"{os.path.relpath(error.filename, self._work)!a} cannot be listed: {error.strerror}")

    def sync(self) -> None:
        """Sync the result files and their folders. A task is reported as ended only after this."""
        folders = {parent for path in self._paths for parent in (self._work / path).parents[: path.count("/") + 1]}
        for path in (*(self._work / path for path in self._paths), *folders):
            with contextlib.suppress(OSError), libc.closing(os.open(path, _READ_FLAGS)) as file:
                os.fsync(file)

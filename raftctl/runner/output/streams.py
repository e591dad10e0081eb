"""Reads one output stream of a task from its segment files, which the supervisor may be rotating meanwhile."""

import contextlib
import os
from pathlib import Path

from raftctl.runner.linux import libc
from raftctl.runner.supervisor import protocol

_BLOCK = 2**16


class OutputStream:
    """One stream of a task, addressed by byte offsets. Segments that were deleted leave a gap."""

    def __init__(self, directory: Path, name: str) -> None:
        self._directory, self._name = directory, name

    def read(self, offset: int, size: int) -> tuple[int, bytes]:
        """Return the offset of the first stored byte at or after `offset`, and up to `size` bytes from there."""
        for start, end in self._extents():
            if offset < end and (data := self._read(start, max(offset, start), size)):
                return max(offset, start), data
        return offset, b""

    def read_start(self, size: int) -> bytes:
        """Return up to `size` bytes from the stream's first segment, which is quicker than listing the segments."""
        return self._read(0, 0, size) if size > 0 else b""

    def end(self) -> int:
        """Return the offset just past the last stored byte."""
        return max((end for _, end in self._extents()), default=0)

    def start_of_last(self, lines: int, until: int | None = None) -> int:
        """Return the offset at which the last `lines` lines begin.

        If there are fewer lines since a gap, the offset is before the gap, so that the reader notices the gap.
        """
        until = self.end() if until is None else until
        if not lines:
            return until
        position = until - 1  # The last byte ends the last line, whatever it is.
        for start, end in reversed(self._extents()):
            if end < position:
                return end
            while position > start:
                at = max(start, position - _BLOCK)
                block = self._read(start, at, position - at)
                if (found := block.count(b"\n")) >= lines:
                    return at + len(block.rsplit(b"\n", lines)[0]) + 1
                lines, position = lines - found, at
        return 0

    def _extents(self) -> list[tuple[int, int]]:
        """Return the start and end offset of each segment, in order.

        All segments are listed before any is measured. So a segment that has a successor is seen at its final size, and
        no false gap appears.
        """
        found = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self._directory) as entries:
            for entry in list(entries):
                name, _, start = entry.name.rpartition(".")
                if name == self._name and start.isdecimal():
                    with contextlib.suppress(FileNotFoundError):
                        found.append((int(start), int(start) + entry.stat().st_size))
        return sorted(found)

    def _read(self, segment: int, offset: int, size: int) -> bytes:
        path = f"{self._directory}/{protocol.segment_name(self._name, segment)}"
        with contextlib.suppress(FileNotFoundError), libc.closing(os.open(path, os.O_RDONLY)) as file:
            return os.pread(file, size, offset - segment)
        return b""

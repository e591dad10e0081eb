"""Copies a task's output from a pipe into a bounded series of files.

The task is never made to wait: output that can't be kept leaves a gap. While the disk is full, output is held in
memory, up to a limit, and is written once there is room again.
"""

import contextlib
import os

from raftctl.runner.supervisor import protocol

_READ_SIZE = 2**16
_DRAIN_READS = 32
"""The most reads that `Capture.drain` makes, which is enough to empty the largest pipe.

There is a limit because a process that could not be killed might keep a pipe full for ever.
"""
_TAIL, _BACKLOG = 2**16, 2**20


class Capture:
    """One output stream of a task: the pipe that it is written to, and the segment files that store it."""

    def __init__(self, stream: str, limit: int) -> None:
        self.stream = stream
        self.size = 0
        """The number of bytes that were written to the pipe, whether or not they were kept."""
        self.tail = bytearray()
        """The end of the stream: all that has yet to be written to a file, and at least the last 64 KiB."""
        self.pipe, self.write_end = os.pipe()
        os.set_blocking(self.pipe, False)
        self._segment_size = max(1, limit // protocol.SEGMENTS)
        self._segments: list[int] = []
        self._file: int | None = None
        self._position = 0
        """The offset in the stream of the next byte to write."""

    @property
    def is_behind(self) -> bool:
        return self._position < self.size

    def pump(self) -> bool:
        """Copy one chunk from the pipe to the files, and return whether there was anything to read."""
        try:
            data = os.read(self.pipe, _READ_SIZE)
        except BlockingIOError:
            return False
        self.tail += data
        self.size += len(data)
        self.flush()
        return bool(data)

    def flush(self) -> None:
        """Write as much pending output as the disk takes, and drop the oldest part of a backlog that is too long."""
        with contextlib.suppress(OSError):
            while self.is_behind:
                self._position += self._write(self.tail[self._position - self.size :])
        if self.size - self._position > _BACKLOG:
            self._close()
            self._position = self.size - _BACKLOG
        del self.tail[: -max(_TAIL, self.size - self._position)]

    def drain(self) -> None:
        """Copy what is left in the pipe."""
        for _ in range(_DRAIN_READS):
            if not self.pump():
                break

    def keep_only_tail(self) -> None:
        """Delete the files of a long stream to free disk space. The next flush writes its tail again."""
        if self.size > _BACKLOG:
            self._close()
            while self._segments:
                with contextlib.suppress(OSError):
                    os.unlink(protocol.segment_name(self.stream, self._segments.pop()))
            self._position = self.size - min(_TAIL, len(self.tail))

    def finish(self) -> None:
        """Write the pending output, and sync the stream's files."""
        self.flush()
        self._close()
        for offset in self._segments:
            with contextlib.suppress(OSError), open(protocol.segment_name(self.stream, offset), "rb") as file:
                os.fsync(file)

    def _write(self, data: bytearray) -> int:
        if self._file is None or self._position - self._segments[-1] >= self._segment_size:
            self._close()
            if len(self._segments) == protocol.SEGMENTS:
                os.unlink(protocol.segment_name(self.stream, self._segments.pop(1)))
            name = protocol.segment_name(self.stream, self._position)
            self._file = os.open(name, os.O_WRONLY | os.O_CREAT, 0o600)
            self._segments.append(self._position)
        return os.write(self._file, data[: self._segments[-1] + self._segment_size - self._position])

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):
                os.close(file)
                if self._segments[-1] == self._position:  # On a full disk, empty files must not push out the others.
                    os.unlink(protocol.segment_name(self.stream, self._segments.pop()))

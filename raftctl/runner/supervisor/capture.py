"""Copies a pipe into a bounded series of files. The writer is never held up: what can't be kept leaves a gap."""

import contextlib
import os

from raftctl.runner.supervisor import contract

_READ_SIZE = 2**16
_DRAIN_READS = 32
"""Enough for the largest pipe. A process that could not be killed might keep one full for ever."""


class Capture:
    def __init__(self, stream: str, limit: int) -> None:
        self.stream = stream
        self.size = 0
        """Of all that was written to the pipe, kept or not."""
        self.pipe, self.inlet = os.pipe()
        os.set_blocking(self.pipe, False)
        self._segment_size = max(1, limit // contract.SEGMENTS)
        self._segments: list[int] = []
        self._file: int | None = None

    def pump(self) -> bool:
        """Returns whether there was anything to read."""
        try:
            data = os.read(self.pipe, _READ_SIZE)
        except BlockingIOError:
            return False
        end = self.size + len(data)
        try:
            while self.size < end:
                self.size += self._write(data[self.size - end :])
        except OSError:
            self._close()
            self.size = end
        return bool(data)

    def finish(self) -> None:
        for _ in range(_DRAIN_READS):
            if not self.pump():
                break
        self._close()
        for offset in self._segments:
            with contextlib.suppress(OSError), open(contract.segment_name(self.stream, offset), "rb") as file:
                os.fsync(file)

    def _write(self, data: bytes) -> int:
        if self._file is None or self.size - self._segments[-1] >= self._segment_size:
            self._close()
            if len(self._segments) == contract.SEGMENTS:
                os.unlink(contract.segment_name(self.stream, self._segments.pop(1)))
            self._file = os.open(contract.segment_name(self.stream, self.size), os.O_WRONLY | os.O_CREAT, 0o600)
            self._segments.append(self.size)
        return os.write(self._file, data[: self._segments[-1] + self._segment_size - self.size])

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):
                os.close(file)
                if self._segments[-1] == self.size:  # On a full disk, empty files must not push out the others.
                    os.unlink(contract.segment_name(self.stream, self._segments.pop()))

"""A supervisor's socket, where daemons come and go."""

import contextlib
import json
import socket

from raftctl.runner.supervisor import protocol
from raftctl.runner.supervisor.fence import Fence

_MAX_LINE = 256
_MAX_VISITORS = 8


class ControlSocket:
    def __init__(self, listener: socket.socket, task: str, secret: str, fence: Fence | None) -> None:
        self._listener, self._task, self._secret, self._fence = listener, task, secret, fence
        self._visitors: dict[int, tuple[socket.socket, bytearray]] = {}
        self.pid: int | None = None
        """The payload's, which a daemon is told."""
        self.told_to_stop = self.told_of_filled_disk = False

    @property
    def is_connected(self) -> bool:
        return bool(self._visitors)

    def descriptors(self) -> list[int]:
        return [*self._visitors, self._listener.fileno()]

    def attend(self, descriptor: int) -> None:
        """One of `descriptors` is readable."""
        if descriptor in self._visitors:
            self._hear(descriptor)
            return
        with contextlib.suppress(OSError):
            visitor, _ = self._listener.accept()
            visitor.setblocking(False)
            if len(self._visitors) < _MAX_VISITORS:
                _say(visitor, {"version": protocol.VERSION})
                self._visitors[visitor.fileno()] = visitor, bytearray()

    def _hear(self, descriptor: int) -> None:
        visitor, heard = self._visitors[descriptor]
        with contextlib.suppress(OSError):
            heard += (data := visitor.recv(_MAX_LINE))
            *lines, heard[:] = heard.split(b"\n")
            for line in lines:
                self._obey(visitor, bytes(line))
            if data and len(heard) < _MAX_LINE:
                return
        del self._visitors[descriptor]
        visitor.close()

    def _obey(self, visitor: socket.socket, line: bytes) -> None:
        if line == protocol.STOP:
            self.told_to_stop = True
        elif line == protocol.FILLING_DISK:
            self.told_of_filled_disk = True
        elif line.startswith(protocol.UNTIL) and self._fence:
            with contextlib.suppress(ValueError, OverflowError):
                self._fence.extend(int(line.removeprefix(protocol.UNTIL)) / 1000)
        elif line.startswith(protocol.PROVE):
            proof = protocol.proof(self._secret, line.removeprefix(protocol.PROVE), self._task, protocol.boot_id())
            _say(visitor, {"proof": proof, "pid": self.pid})


def _say(visitor: socket.socket, message: object) -> None:
    visitor.sendall(json.dumps(message).encode() + b"\n")

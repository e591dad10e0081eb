"""The supervisor's end of its Unix socket, on which daemons connect and send commands."""

import contextlib
import json
import os
import socket
from collections.abc import Callable

from raftctl.runner.supervisor import protocol
from raftctl.runner.supervisor.fence import Fence

_MAX_LINE = 256
_MAX_CLIENTS = 8
_EXEC_DESCRIPTORS = 4


class ControlSocket:
    """Accepts connections without blocking, answers authentication challenges, and notes the commands received."""

    def __init__(self, listener: socket.socket, task: str, secret: str, fence: Fence | None) -> None:
        self._listener, self._task, self._secret, self._fence = listener, task, secret, fence
        self._clients: dict[int, tuple[socket.socket, bytearray]] = {}
        self.pid: int | None = None
        """The payload's process ID, which is sent to each daemon that connects."""
        self.stop_requested = self.is_blamed_for_disk = False
        self.on_exec: Callable[[list[int]], None] | None = None
        """What to call with the descriptors of an `EXEC`, or None while the task takes no command."""

    @property
    def is_connected(self) -> bool:
        return bool(self._clients)

    def descriptors(self) -> list[int]:
        return [*self._clients, self._listener.fileno()]

    def close(self) -> None:
        """Stop listening and close every connection, which tells the daemons that the task has ended."""
        self._listener.close()
        for client, _ in self._clients.values():
            client.close()

    def handle(self, descriptor: int) -> None:
        """Accept a connection or read commands, when this one of `descriptors` is readable."""
        if descriptor in self._clients:
            self._receive(descriptor)
            return
        with contextlib.suppress(OSError):
            client, _ = self._listener.accept()
            client.setblocking(False)
            if len(self._clients) < _MAX_CLIENTS:
                _send(client, {"version": protocol.VERSION})
                self._clients[client.fileno()] = client, bytearray()

    def _receive(self, descriptor: int) -> None:
        client, buffer = self._clients[descriptor]
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            data, passed, _, _ = socket.recv_fds(client, _MAX_LINE, _EXEC_DESCRIPTORS)
            for each in passed:
                cleanup.callback(os.close, each)
                os.set_inheritable(each, False)
            buffer += data
            *lines, buffer[:] = buffer.split(b"\n")
            for line in lines:
                self._handle_line(client, bytes(line), passed)
            if data and len(buffer) < _MAX_LINE:
                return
        del self._clients[descriptor]
        client.close()

    def _handle_line(self, client: socket.socket, line: bytes, passed: list[int]) -> None:
        if line == protocol.STOP:
            self.stop_requested = True
        elif line == protocol.EXEC and self.on_exec and len(passed) == _EXEC_DESCRIPTORS:
            self.on_exec(passed)
        elif line == protocol.FILLING_DISK:
            self.is_blamed_for_disk = True
        elif line.startswith(protocol.UNTIL) and self._fence:
            with contextlib.suppress(ValueError, OverflowError):
                self._fence.extend(int(line.removeprefix(protocol.UNTIL)) / 1000)
        elif line.startswith(protocol.PROVE):
            proof = protocol.proof(self._secret, line.removeprefix(protocol.PROVE), self._task, protocol.boot_id())
            _send(client, {"proof": proof, "pid": self.pid})


def _send(client: socket.socket, message: object) -> None:
    client.sendall(json.dumps(message).encode() + b"\n")

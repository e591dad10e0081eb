"""The daemon's end of a supervisor's socket.

The daemon sends no command until the supervisor has proved that it was started for this task during this boot.
"""

import asyncio
import contextlib
import hmac
import os
import secrets
import socket
from collections.abc import AsyncIterator
from typing import TypeVar

import msgspec

from raftctl.runner.linux.async_io import send
from raftctl.runner.supervisor import protocol
from raftctl.runner.task_directory import Launch, TaskDirectory, Versioned
from transports import unix

T = TypeVar("T")

TIMEOUT = 1.0
_MAX_LINE = 1024


class UnknownSupervisor(Exception):
    """The process at a task's socket is not the task's supervisor, or is not one that this release can talk to."""


class _Proof(msgspec.Struct):
    """A supervisor's answer to `PROVE`, with its payload's process ID if that has started."""

    proof: str
    pid: int | None


class SupervisorConnection:
    """An authenticated connection to a supervisor.

    The daemon has the supervisor send signals, and sends none itself.
    """

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, launch: Launch, pid: int | None
    ) -> None:
        self._reader, self._writer, self.launch, self.pid = reader, writer, launch, pid

    def stop(self) -> None:
        send(self._writer, protocol.STOP + b"\n")

    def stop_for_filling_disk(self) -> None:
        """Have the task killed for filling the disk. A supervisor of release 0.1 understands only the `STOP` line."""
        send(self._writer, protocol.FILLING_DISK + b"\n" + protocol.STOP + b"\n")

    def extend_fence(self, until: float) -> None:
        """Tell the supervisor the new deadline of the task's lease."""
        send(self._writer, protocol.UNTIL + b"%d\n" % (until * 1000))

    def exec(self, descriptors: list[int]) -> None:
        """Have a command started, with a socket for its monitor and its three streams. A refusal closes the socket."""
        with socket.socket(fileno=os.dup(self._writer.get_extra_info("socket").fileno())) as copy:
            socket.send_fds(copy, [protocol.EXEC + b"\n"], descriptors)

    async def wait(self) -> None:
        """Wait until the supervisor closes the connection, which it does by exiting."""
        with contextlib.suppress(ConnectionError):
            await self._reader.read(1)


@contextlib.asynccontextmanager
async def connect(directory: TaskDirectory) -> AsyncIterator[SupervisorConnection]:
    """Connect to a task's supervisor and authenticate it. Raises `UnknownSupervisor`, or `OSError` if none listens."""
    launch = directory.launch()
    if launch is None or (launch.task, launch.boot) != (directory.path.name, protocol.boot_id()):
        raise UnknownSupervisor("it was not started during this boot")
    reader, writer = await asyncio.open_unix_connection(sock=unix.connect(directory.socket), limit=_MAX_LINE)
    with contextlib.closing(writer):
        if (version := (await _receive(directory, reader, Versioned)).version) not in protocol.KNOWN_VERSIONS:
            raise UnknownSupervisor(f"it speaks version {version}, which this release does not know")
        nonce = secrets.token_hex(16).encode()
        send(writer, protocol.PROVE + nonce + b"\n")
        answer = await _receive(directory, reader, _Proof)
        expected = protocol.proof(launch.secret, nonce, launch.task, launch.boot)
        if not hmac.compare_digest(answer.proof.encode(), expected.encode()):
            raise UnknownSupervisor("its proof is wrong")
        yield SupervisorConnection(reader, writer, launch, answer.pid)


async def _receive(directory: TaskDirectory, reader: asyncio.StreamReader, kind: type[T]) -> T:
    """Read and decode one message, waiting past the timeout only for a supervisor that is known to be alive."""
    while True:
        try:
            async with asyncio.timeout(TIMEOUT):
                line = await reader.readline()
            if not line:
                raise ConnectionResetError("it closed the connection")
            return msgspec.json.decode(line, type=kind)
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise UnknownSupervisor("it does not speak as one") from None
        except TimeoutError:
            if _is_only_slow(directory):
                continue
            if directory.final_state():
                raise ConnectionResetError("it has ended") from None
            raise UnknownSupervisor("it does not answer") from None


def _is_only_slow(directory: TaskDirectory) -> bool:
    """Return whether a silent supervisor is alive: it has yet to claim the task, or is busy, perhaps with a sync."""
    if (supervisor := directory.supervisor()) is None:
        return directory.is_locked() and not directory.final_state()
    with contextlib.suppress(OSError):
        return os.path.samefile(f"/proc/{supervisor.pid}/cwd", directory.path)
    return False

"""Meeting a supervisor. Nothing is asked of it until it has proved that it is ours, for this task and this boot."""

import asyncio
import contextlib
import hmac
import os
import secrets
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
    """What is at a task's socket is not its supervisor."""


class _Proof(msgspec.Struct):
    proof: str
    pid: int | None


class SupervisorConnection:
    """Signals go through the supervisor, and never from here to a process ID."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, launch: Launch, pid: int | None
    ) -> None:
        self._reader, self._writer, self.launch, self.pid = reader, writer, launch, pid

    def stop(self) -> None:
        send(self._writer, protocol.STOP + b"\n")

    def stop_for_filling_disk(self) -> None:
        """A supervisor of release 0.1 understands only the second line."""
        send(self._writer, protocol.FILLING_DISK + b"\n" + protocol.STOP + b"\n")

    def extend_fence(self, until: float) -> None:
        send(self._writer, protocol.UNTIL + b"%d\n" % (until * 1000))

    async def wait(self) -> None:
        with contextlib.suppress(ConnectionError):
            await self._reader.read(1)


@contextlib.asynccontextmanager
async def connect(directory: TaskDirectory) -> AsyncIterator[SupervisorConnection]:
    """Raises `UnknownSupervisor`, or an `OSError` if nobody is there."""
    launch = directory.launch()
    if launch is None or (launch.task, launch.boot) != (directory.path.name, protocol.boot_id()):
        raise UnknownSupervisor("it was not started during this boot")
    reader, writer = await asyncio.open_unix_connection(sock=unix.connect(directory.socket), limit=_MAX_LINE)
    with contextlib.closing(writer):
        if (version := (await _hear(directory, reader, Versioned)).version) not in protocol.KNOWN_VERSIONS:
            raise UnknownSupervisor(f"it speaks version {version}, which this release does not know")
        nonce = secrets.token_hex(16).encode()
        send(writer, protocol.PROVE + nonce + b"\n")
        answer = await _hear(directory, reader, _Proof)
        expected = protocol.proof(launch.secret, nonce, launch.task, launch.boot)
        if not hmac.compare_digest(answer.proof.encode(), expected.encode()):
            raise UnknownSupervisor("its proof is wrong")
        yield SupervisorConnection(reader, writer, launch, answer.pid)


async def _hear(directory: TaskDirectory, reader: asyncio.StreamReader, kind: type[T]) -> T:
    while True:
        try:
            async with asyncio.timeout(TIMEOUT):
                line = await reader.readline()
            if not line:
                raise ConnectionResetError("it hung up")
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
    """It has not got as far as its claim, or the process that made the claim is still at work, perhaps syncing."""
    if (supervisor := directory.supervisor()) is None:
        return directory.is_locked() and not directory.final_state()
    with contextlib.suppress(OSError):
        return os.path.samefile(f"/proc/{supervisor.pid}/cwd", directory.path)
    return False

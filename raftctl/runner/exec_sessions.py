"""The node's side of `raftctl task exec`: connects a command's streams to a client's requests.

The task's supervisor starts the command (`supervisor/exec_command.py`). Output is read only when the client asks for
it, and a write is answered only once the command has taken it, so neither direction is buffered beyond a pipe. Every
request may be repeated, so a session survives a change of gateway. It ends when its client stops renewing it.
"""

import asyncio
import contextlib
import fcntl
import os
import signal
import socket
import termios
from pathlib import Path

import msgspec

from raftctl.runner.linux.async_io import await_ready, send
from raftctl.runner.supervisor import client
from raftctl.runner.task_directory import TaskDirectory
from statemachine.kernel.errors import Conflict, Denied, Invalid, NotFound
from statemachine.protocol.requests import exec_sessions as requests
from statemachine.protocol.requests.exec_sessions import ExecOutput, Terminal
from statemachine.runtime.concurrency import race

MAX_SESSIONS = 32
_CHUNK = 2**18
_START_TIMEOUT = 5.0
_KILLED = 128 + signal.SIGKILL
_END_OF_INPUT = b"\x04"
"""Ctrl-D, since a terminal's input cannot be closed by itself."""


class _Started(msgspec.Struct):
    error: str | None


class _Session:
    """One command, with this process's ends of its streams. With a terminal, those are copies of one descriptor."""

    def __init__(self, terminal: Terminal | None) -> None:
        self._terminal, self._resources = terminal, contextlib.ExitStack()
        self._reading, self._writing = asyncio.Lock(), asyncio.Lock()
        self._stdin: int | None = None
        self._outputs: dict[str, int] = {}
        self._last, self._chunks, self._written, self._signals = ExecOutput(), 0, 0, 0
        self._exit_code: int | None = None
        self._exited, self._is_closed = asyncio.Event(), False
        self.started: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        self.expiry: asyncio.Timeout | None = None

    async def run(self, directory: TaskDirectory, request: requests.StartExec) -> None:
        """Start the command, and keep it until the session expires. The command is killed at that time."""
        try:
            async with asyncio.timeout(_START_TIMEOUT):
                lines = await self._start(directory, request)
            async with asyncio.timeout(requests.SESSION_TTL) as self.expiry:
                self.started.set_result(None)
                with contextlib.suppress(OSError, ValueError):  # Its monitor is killed when the task ends.
                    self._exit_code = int(await lines.readline())
                self._exited.set()
                await asyncio.Event().wait()
        except Denied as error:
            self.started.set_result(error)
        except (OSError, client.UnknownSupervisor, msgspec.DecodeError):
            pass
        finally:
            if not self.started.done():
                cause = "it is not running, is stopping, or was started by an earlier release"
                self.started.set_result(Conflict(f"the task takes no command: {cause}", code="task_not_running"))
            self._is_closed, self.expiry = True, None
            self._exited.set()
            async with self._reading, self._writing:  # No descriptor is closed while a request waits for it.
                self._resources.close()

    async def _start(self, directory: TaskDirectory, request: requests.StartExec) -> asyncio.StreamReader:
        async with client.connect(directory) as supervisor:
            user = supervisor.launch.user
            if request.only_if_confined and not (user and user.no_new_privileges):
                raise Denied(requests.NOT_CONFINED, code="operator_on_manager")
            with contextlib.ExitStack() as theirs:
                ours, monitor = map(self._resources.enter_context, socket.socketpair())
                supervisor.exec([theirs.enter_context(monitor).fileno(), *self._open_streams(theirs)])
        lines, self._monitor = await asyncio.open_unix_connection(sock=ours.dup())
        self._resources.callback(self._monitor.transport.abort)
        term = self._terminal and self._terminal.name
        send(self._monitor, msgspec.json.encode({"command": request.command, "term": term}) + b"\n")
        if error := msgspec.json.decode(await lines.readline(), type=_Started).error:
            self._last = ExecOutput(stderr=f"{error}\n".encode())
        return lines

    def _open_streams(self, theirs: contextlib.ExitStack) -> list[int]:
        """Open this process's ends of the command's streams, and return the other ends, which `theirs` closes."""

        def pair(ours: int, other: int) -> tuple[int, int]:
            self._resources.callback(os.close, ours)
            theirs.callback(os.close, other)
            os.set_blocking(ours, False)
            return ours, other

        def pipe() -> tuple[int, int]:
            ends = os.pipe()
            with contextlib.suppress(OSError):  # Only the speed depends on it.
                fcntl.fcntl(ends[0], fcntl.F_SETPIPE_SZ, _CHUNK)
            return ends

        self._resources.callback(self._close_stdin)
        if self._terminal:
            self._outputs["stdout"], device = pair(*os.openpty())
            self._stdin = os.dup(self._outputs["stdout"])
            self.resize(self._terminal.rows, self._terminal.columns)
            return [device] * 3
        stdin, self._stdin = pipe()
        theirs.callback(os.close, stdin)
        os.set_blocking(self._stdin, False)
        self._outputs["stdout"], stdout = pair(*pipe())
        self._outputs["stderr"], stderr = pair(*pipe())
        return [stdin, stdout, stderr]

    async def read(self, number: int) -> ExecOutput:
        """Return the chunk of output with this number, which is the next one or, for a repeated request, the last."""
        async with self._reading:
            self._require_open()
            if number == self._chunks:
                if self._chunks or not self._last.stderr:  # Otherwise it says why the command did not start.
                    self._last = await self._next_output()
                self._chunks += 1
            elif number != self._chunks - 1:
                raise Invalid("the command's output is being read out of order")
            return self._last

    async def _next_output(self) -> ExecOutput:
        while True:
            has_exited, found = self._exited.is_set(), {}
            for name, descriptor in list(self._outputs.items()):
                try:
                    found[name] = os.read(descriptor, _CHUNK)
                except BlockingIOError:
                    continue
                except OSError:  # A terminal's output ends with EIO.
                    found[name] = b""
                if not found[name]:
                    del self._outputs[name]
            if any(found.values()):
                return ExecOutput(found.get("stdout", b""), found.get("stderr", b""))
            if has_exited:
                self._require_open()
                return ExecOutput(exit_code=_KILLED if self._exit_code is None else self._exit_code)
            await race(self._await_exit(), await_ready(readable=list(self._outputs.values())))

    async def write(self, offset: int, data: bytes, *, is_last: bool) -> bool:
        """Write the part of `data` that has not been written yet. Return whether the command still takes input."""
        async with self._writing:
            self._require_open()
            if offset > self._written:
                raise Invalid("the command's input is being written out of order")
            data += _END_OF_INPUT * bool(is_last and self._terminal)
            while self._stdin is not None and (rest := memoryview(data)[self._written - offset :]):
                if self._exited.is_set():
                    return False
                try:
                    self._written += os.write(self._stdin, rest)
                except BlockingIOError:
                    await race(self._await_exit(), await_ready(writable=[self._stdin]))
                except OSError:
                    self._close_stdin()
            if is_last:
                self._close_stdin()
            return self._stdin is not None

    def resize(self, rows: int, columns: int) -> None:
        if self._terminal and "stdout" in self._outputs:
            termios.tcsetwinsize(self._outputs["stdout"], (rows, columns))

    def send_signal(self, serial: int, name: str) -> None:
        if serial > self._signals:
            self._signals = serial
            send(self._monitor, bytes([signal.Signals[f"SIG{name}"]]))

    def expire_in(self, seconds: float) -> None:
        if self.expiry and not self.expiry.expired():
            self.expiry.reschedule(asyncio.get_running_loop().time() + seconds)

    async def _await_exit(self) -> None:
        await self._exited.wait()

    def _close_stdin(self) -> None:
        if self._stdin is not None:
            os.close(self._stdin)
            self._stdin = None

    def _require_open(self) -> None:
        if self._is_closed:
            raise _ended()


class ExecSessions:
    """Answers the requests for the commands that run in this node's tasks, whose directories are in `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._sessions: dict[str, _Session] = {}
        self._group: asyncio.TaskGroup | None = None

    async def run(self) -> None:
        """Own the sessions until cancelled, which ends their commands."""
        try:
            async with asyncio.TaskGroup() as self._group:
                await asyncio.Event().wait()
        finally:
            self._group = None

    async def answer(self, request: requests.ForExec) -> object:
        if isinstance(request, requests.StartExec):
            await self._start(request)
            return None
        if (session := self._sessions.get(request.session)) is None or session.expiry is None:
            raise _ended()
        match request:
            case requests.ReadExec():
                return await session.read(request.number)
            case requests.WriteExec():
                return await session.write(request.offset, request.data, is_last=request.is_last)
            case requests.ResizeExec():
                session.resize(request.rows, request.columns)
            case requests.SignalExec():
                session.send_signal(request.serial, request.signal)
            case requests.RenewExec():
                session.expire_in(0 if request.close else requests.SESSION_TTL)
        return None

    async def _start(self, request: requests.StartExec) -> None:
        if (session := self._sessions.get(request.session)) is None:
            if self._group is None:
                raise Conflict("the task's node is starting or stopping.\nTry again.")
            if len(self._sessions) >= MAX_SESSIONS:
                raise Conflict(f"the task's node already runs its limit of {MAX_SESSIONS} such commands")
            session = self._sessions[request.session] = _Session(request.terminal)
            task = self._group.create_task(session.run(TaskDirectory(self._root / request.task), request))
            task.add_done_callback(lambda _: self._sessions.pop(request.session))
        if error := await asyncio.shield(session.started):
            raise error


def _ended() -> NotFound:
    cause = f"its node's daemon restarted, or did not hear from this client for {requests.SESSION_TTL:g}s"
    return NotFound(f"the command has been killed, because {cause}", code="exec_ended")

"""The requests of `raftctl task exec`, which a gateway relays to the task's node. Each is safe to repeat.

The client names its session with a random ID, which is never stored or shown. So only it can use the session.
"""

from typing import Annotated, Literal

import msgspec

from statemachine.model.jobs.exec_access import NOT_CONFINED as NOT_CONFINED
from statemachine.protocol.rpc import Request

SESSION_TTL = 15.0
"""The seconds after its last renewal at which a node ends a session, and kills its command."""
MAX_WRITE = 2**18

SignalName = Literal["TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "KILL"]
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Cells = Annotated[int, msgspec.Meta(ge=0, lt=2**16)]


class Terminal(msgspec.Struct):
    """The size of a command's terminal, and its `TERM`."""

    rows: _Cells
    columns: _Cells
    name: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9._+-]{1,64}\Z")]


class StartExec(Request[None], tag="StartExec"):
    """Starts a command in a running task. The gateway first records an event, and sets `only_if_confined`."""

    required_role = "operator"
    node: str
    session: Annotated[str, msgspec.Meta(min_length=32, max_length=32)]
    task: str
    command: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    terminal: Terminal | None = None
    only_if_confined: bool = False
    """Whether the node must refuse unless it started the task as an operator's on a manager."""


class ExecOutput(msgspec.Struct, frozen=True, omit_defaults=True):
    """A chunk of a command's output. The last one has no output, and has the exit code."""

    stdout: bytes = b""
    stderr: bytes = b""
    exit_code: int | None = None


class ReadExec(Request[ExecOutput], tag="ReadExec"):
    """Waits for the chunk of output with this number. Chunks are read in order, from 0."""

    required_role = "operator"
    node: str
    session: str
    number: _Count


class WriteExec(Request[bool], tag="WriteExec"):
    """Waits until the command has taken this part of its input. Returns whether it takes more."""

    required_role = "operator"
    node: str
    session: str
    offset: _Count
    data: Annotated[bytes, msgspec.Meta(max_length=MAX_WRITE)]
    is_last: bool = False


class ResizeExec(Request[None], tag="ResizeExec"):
    """Sets the size of the command's terminal."""

    required_role = "operator"
    node: str
    session: str
    rows: _Cells
    columns: _Cells


class SignalExec(Request[None], tag="SignalExec"):
    """Signals the command's process group, unless a request with this `serial` or a later one has done so."""

    required_role = "operator"
    node: str
    session: str
    serial: _Count
    signal: SignalName


class RenewExec(Request[None], tag="RenewExec"):
    """Keeps a session for `SESSION_TTL` more seconds or, with `close`, ends it."""

    required_role = "operator"
    node: str
    session: str
    close: bool = False


ForExec = StartExec | ReadExec | WriteExec | ResizeExec | SignalExec | RenewExec

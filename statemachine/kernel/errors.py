"""Every error that the library raises, and how one is sent to another process."""

import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from statemachine.kernel.public import public
from statemachine.kernel.redaction import redact

_MAX_MESSAGE = 4096


@public
class Error(Exception):
    """The base class of every error that the library raises.

    `code` is a stable string for programs to test, such as `join_code_expired`. Unless the error has a more specific
    one, it is the class's name in snake case. The message is for people, and may change. It often repeats what a user
    typed, so any private key, token or join code in it is removed.
    """

    code = "error"

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))
        if code:
            self.code = code

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.code = re.sub(r"(?<=.)(?=[A-Z])", "_", cls.__name__).lower()


@public
class Rejected(Error):
    """The cluster refused the request. Nothing changed, and no attempt can still take effect."""


@public
class Conflict(Rejected):
    """The state is not what the request expected."""

    current: Mapping[str, Any] = MappingProxyType({})
    """After a failed condition on keys, the `Entry` of each just afterwards, or None if it was absent."""


@public
class LockLost(Conflict):
    """A lock or session is no longer held. Another client may have held the lock since."""


@public
class NotFound(Rejected):
    """The request names something that does not exist."""


@public
class TooLarge(Rejected):
    """The request is past a limit, which the message names."""


@public
class Denied(Rejected):
    """The caller may not do this."""


@public
class Invalid(Rejected):
    """The request is malformed, whatever the state."""


@public
class CommandFailed(Rejected):
    """A command raised something other than `Rejected`. Its writes were rolled back."""


@public
class Unavailable(Error):
    """The cluster could not be reached. Nothing changed, and no attempt can still take effect."""


@public
class Timeout(Error, TimeoutError):
    """A wait timed out before its condition was met."""


@public
class OutcomeUnknown(Error):
    """A write was sent, and no answer came. Repeating it under `request_id` takes effect at most once."""

    def __init__(self, message: str, request_id: str | None = None, *, code: str | None = None) -> None:
        super().__init__(message, code=code)
        self.request_id = request_id


@public
class FellBehind(Error):
    """A watch, or a read of an earlier revision, needs changes that are no longer kept."""


@public
class OutputMissing(Error):
    """Some of a task's output is not available: it was truncated or deleted, or its node is unreachable."""

    def __init__(self, message: str, *, with_node: bool = False, code: str | None = None) -> None:
        super().__init__(message, code=code)
        self.with_node = with_node
        """Whether all other output on the task's node is unavailable too."""


@public
class Halted(Error):
    """This node cannot safely go on. The message says why, and what to do."""


class StorageError(Halted):
    """A file of this node is damaged or can't be written."""


class DiskFull(StorageError):
    """A file of this node can't be written, because its file system has no space left."""


class Removed(Halted):
    """This node no longer belongs to its cluster."""


class Duplicate(Halted):
    """Another copy of this node's data directory holds its identity."""


class Demoted(Halted):
    """This node is no longer a manager. A daemon goes on as a runner."""


class Diverged(Halted):
    """This node's state differs from the state that the other managers agree on."""


class Misfit(Halted):
    """This node's code does not fit a table as the state has it. In a command, it stops the replica."""


class ClientLapsed(Error):
    """The cluster has forgotten the sender of a request, and did not apply this attempt."""


OK = 0

# These numbers are stored with results, so they never change.
_KINDS: dict[int, type[Error]] = {
    1: Error,
    2: Rejected,
    3: Conflict,
    4: NotFound,
    5: TooLarge,
    6: Denied,
    7: Invalid,
    8: CommandFailed,
    9: Unavailable,
    10: OutcomeUnknown,
    11: ClientLapsed,
    12: Removed,
    13: LockLost,
    14: FellBehind,
    15: Demoted,
    16: Duplicate,
}
_NUMBERS = {kind: number for number, kind in _KINDS.items()}
_CODE_LINE = re.compile(r"(.*)\n\[(\w+)\]", re.DOTALL)
_CLASS_LINE = re.compile(r'(.*)\n(\{"classes":[^\n]*)', re.DOTALL)
_NO_CLASSES = '{"classes":[]}'
_OWN_PACKAGES = ("statemachine", "raftctl")


def require_format(file: object, found: int, newest: int) -> None:
    """Raise `StorageError` if a file has a later format than the newest that this release reads."""
    if found > newest:
        message = f"{file} has format {found}, and this release reads {newest}. Upgrade raftctl."
        raise StorageError(message, code="format_too_new")


def number_of(kind: type[Error]) -> int:
    """The number that stands for an error's class, or for its nearest base class that has one."""
    return next(_NUMBERS[base] for base in kind.__mro__ if base in _NUMBERS)


def to_wire(error: Error) -> tuple[int, str]:
    """An error as its class's number and its message.

    If the class is an app's own, a line that describes it follows. A more specific code is the last line, in brackets.
    """
    number, message = number_of(type(error)), describe_error(error, str)
    if classes := _app_classes(type(error)):
        from statemachine.kernel.interop import app_errors

        message += f"\n{app_errors.describe(error, classes, message)}"
    elif _CLASS_LINE.fullmatch(message):
        message += f"\n{_NO_CLASSES}"
    is_specific = error.code != _KINDS[number].code and isinstance(error.code, str) and error.code.isidentifier()
    if is_specific or _CODE_LINE.fullmatch(message):
        message += f"\n[{error.code if is_specific else _KINDS[number].code}]"
    return number, message


def _app_classes(kind: type[Error]) -> list[type]:
    bases = (base for base in kind.__mro__ if issubclass(base, Rejected))
    return [base for base in bases if base.__module__.partition(".")[0] not in _OWN_PACKAGES]


def from_wire(number: int, text: str) -> Error:
    """Rebuild an error from the result of `to_wire`, as the nearest class that this process has."""
    found = _CODE_LINE.fullmatch(text)
    kind, (message, code) = _KINDS.get(number, Error), found.groups() if found else (text, None)
    if described := _CLASS_LINE.fullmatch(message):
        from statemachine.kernel.interop import app_errors

        return app_errors.rebuild(described[2], kind(described[1], code=code))
    return kind(message, code=code)


def describe_error(error: BaseException, show: Callable[[object], str]) -> str:
    """Return `show(error)`, truncated. An app's error may be of any length, and may even raise when it is shown."""
    try:
        return show(error)[:_MAX_MESSAGE]
    except Exception:
        return type(error).__name__

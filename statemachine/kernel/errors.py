"""Every error that the library raises, and the codes by which they travel."""

from collections.abc import Callable

from statemachine.kernel.public import public
from statemachine.kernel.redaction import redact

_MAX_MESSAGE = 4096


@public
class Error(Exception):
    """The base of all of them. Messages repeat what a user typed, so a key or a join code in one is removed."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


@public
class Rejected(Error):
    """The cluster said no. Nothing changed, and no attempt can still take effect."""


@public
class Conflict(Rejected):
    """The state is not what the request expected."""


@public
class LockLost(Conflict):
    """A lock or session was not held any longer. Another may have had it meanwhile."""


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
    """A wait ended before what it waited for."""


@public
class OutcomeUnknown(Error):
    """A write was sent, and no answer came. Repeating it under `request_id` takes effect at most once."""

    def __init__(self, message: str, request_id: str | None = None) -> None:
        super().__init__(message)
        self.request_id = request_id


@public
class FellBehind(Error):
    """A watch can't go on without a gap, because the changes that it needs are no longer kept."""


@public
class OutputMissing(Error):
    """Some of what a task wrote cannot be had: it was cut or collected, or its node is away."""

    def __init__(self, message: str, *, with_node: bool = False) -> None:
        super().__init__(message)
        self.with_node = with_node
        """Whether all else on its node is missing too."""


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
    """This node's state is not the one that the other managers agree on."""


class ClientLapsed(Error):
    """The cluster has forgotten the sender of a request, and did not apply this attempt."""


OK = 0

# Codes are stored with results, so they never change.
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
_CODES = {kind: code for code, kind in _KINDS.items()}


def code_of(kind: type[Error]) -> int:
    return next(_CODES[base] for base in kind.__mro__ if base in _CODES)


def from_code(code: int, message: str) -> Error:
    return _KINDS.get(code, Error)(message)


def describe_error(error: BaseException, show: Callable[[object], str]) -> str:
    """An app's error may be of any length, and may itself raise when it is shown."""
    try:
        return show(error)[:_MAX_MESSAGE]
    except Exception:
        return type(error).__name__

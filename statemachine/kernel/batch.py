"""The contents of a log entry, and the outcome of each command in it."""

import msgspec

from statemachine.kernel import errors


class Call(msgspec.Struct, array_like=True):
    """One call of a command: its name, its encoded arguments, and its sequence number among its client's calls."""

    command: str
    arguments: msgspec.Raw
    sequence: int = 0


class Proposal(msgspec.Struct, array_like=True):
    """Calls from one sender. With a `client`, each has a request ID, and takes effect at most once."""

    calls: list[Call]
    client: str | None = None
    acknowledged: int = 0
    """The sequence number up to which the client has received all results, so that they need not be kept."""
    caller: str | None = None
    """The value of `tx.caller` for these calls. The gateway overwrites whatever a client has put here.

    Entries written by release 0.1 lack this field. Its managers ignore the field, and drop it when they forward it.
    """


class Batch(msgspec.Struct, array_like=True):
    """The payload of one log entry: several proposals, and the leader's timestamps."""

    now: float
    """The leader's wall time."""
    elapsed: int
    """Microseconds since the previous batch of this term."""
    proposals: list[Proposal]


Outcome = tuple[int, bytes]
"""The outcome of a call: `errors.OK` and the encoded result, or the number of an error's class and its message."""


def failure(error: errors.Error) -> Outcome:
    """Return the outcome that reports `error`."""
    number, text = errors.to_wire(error)
    return number, text.encode(errors="replace")


def unwrap(outcome: Outcome) -> bytes:
    """Return an outcome's encoded result, or raise its error."""
    code, payload = outcome
    if code != errors.OK:
        raise errors.from_wire(code, payload.decode(errors="replace"))
    return payload

"""What one log entry holds, and what comes of it."""

import msgspec

from statemachine.kernel import errors


class Call(msgspec.Struct, array_like=True):
    command: str
    arguments: msgspec.Raw
    sequence: int = 0


class Proposal(msgspec.Struct, array_like=True):
    """Calls from one sender. With a `client`, each has a request ID, and takes effect at most once."""

    calls: list[Call]
    client: str | None = None
    acknowledged: int = 0
    """The client wants no more results up to this sequence number."""
    caller: str | None = None
    """What the commands see as `tx.caller`. The gateway overwrites whatever a client has put here.

    Entries written by release 0.1 lack this field. Its managers ignore the field, and drop it when they forward it.
    """


class Batch(msgspec.Struct, array_like=True):
    """The proposals that share an entry, stamped by the leader."""

    now: float
    """The leader's wall time."""
    elapsed: int
    """Microseconds since the previous batch of this term."""
    proposals: list[Proposal]


Outcome = tuple[int, bytes]
"""`errors.OK` and an encoded result, or an error's code and its text."""


def failure(error: errors.Error) -> Outcome:
    number, text = errors.to_wire(error)
    return number, text.encode(errors="replace")


def unwrap(outcome: Outcome) -> bytes:
    """The encoded result, or the error raised."""
    code, payload = outcome
    if code != errors.OK:
        raise errors.from_wire(code, payload.decode(errors="replace"))
    return payload

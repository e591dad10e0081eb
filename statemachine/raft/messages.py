"""What managers say to each other for Raft. Every message carries its sender's term.

A later release may add a message, or a field with a default at the end of one. This release passes over both.
"""

from typing import get_args

import msgspec

from statemachine.raft.storage.interface import Entry


class _Message(msgspec.Struct, array_like=True, frozen=True):
    term: int


class Append(_Message, frozen=True, tag="Append"):
    round: int
    """Counts the leader's broadcasts. An answer repeats it, and so proves that it was given after that broadcast."""
    previous_index: int
    previous_term: int
    entries: list[Entry]
    commit: int
    from_start: bool = False
    """The leader has no earlier entries: a follower that rejects this needs its snapshot."""


class Appended(_Message, frozen=True, tag="Appended"):
    round: int
    accepted: bool
    index: int
    """The follower's log matches the leader's up to here."""


class RequestPreVote(_Message, frozen=True, tag="AskPreVote"):
    last_term: int
    last_index: int


class PreVote(_Message, frozen=True, tag="PreVote"):
    pass


class RequestVote(_Message, frozen=True, tag="AskVote"):
    last_term: int
    last_index: int


class Vote(_Message, frozen=True, tag="Vote"):
    pass


class TimeoutNow(_Message, frozen=True, tag="StandNow"):
    """The leader hands over."""


class NewerTerm(_Message, frozen=True, tag="NewerTerm"):
    """The answer to anything from an earlier term."""


class RequestChunk(_Message, frozen=True, tag="AskChunk"):
    index: int
    offset: int


class Chunk(_Message, frozen=True, tag="Chunk"):
    """A piece of the sender's snapshot: the one asked for, or the first if that snapshot is gone. Empty at the end."""

    index: int
    offset: int
    data: bytes


class Unreadable(_Message, frozen=True, tag="Unreadable"):
    """The snapshot that was fetched does not verify. Its sender makes a new one."""

    index: int


Transfer = RequestChunk | Chunk | Unreadable
"""A snapshot holds only what has committed, so these are good in any term."""

Message = Append | Appended | RequestPreVote | PreVote | RequestVote | Vote | TimeoutNow | NewerTerm | Transfer

_KINDS = {kind.__struct_config__.tag for kind in get_args(Message)}
_decode = msgspec.msgpack.Decoder(Message).decode


class _AnyMessage(msgspec.Struct, array_like=True):
    kind: str


def decode(body: bytes | msgspec.Raw) -> Message | None:
    """None for a message of a later release."""
    try:
        message: Message = _decode(body)
    except msgspec.ValidationError:
        if msgspec.msgpack.decode(body, type=_AnyMessage).kind in _KINDS:
            raise
        return None
    return message

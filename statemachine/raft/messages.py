"""The Raft messages that managers exchange. Every message carries its sender's term.

A later release may add a message, or a field with a default at the end of one. This release ignores both.
"""

from typing import get_args

import msgspec

from statemachine.raft.storage.interface import Entry


class _Message(msgspec.Struct, array_like=True, frozen=True):
    term: int


class Append(_Message, frozen=True, tag="Append"):
    """The leader's AppendEntries request. With no entries, it is a heartbeat."""

    round: int
    """The number of the leader's broadcast. The answer repeats it, which proves that it was given after that broadcast.
    """
    previous_index: int
    previous_term: int
    entries: list[Entry]
    commit: int
    from_start: bool = False
    """Whether the leader has no earlier entries, so that a follower that rejects this needs the leader's snapshot."""


class Appended(_Message, frozen=True, tag="Appended"):
    """A follower's answer to `Append`."""

    round: int
    accepted: bool
    index: int
    """The last index at which the follower's log is known to match the leader's."""


class RequestPreVote(_Message, frozen=True, tag="AskPreVote"):
    """Asks whether the receiver would vote for the sender, before the sender raises its term."""

    last_term: int
    last_index: int


class PreVote(_Message, frozen=True, tag="PreVote"):
    """Grants a pre-vote. A refusal is not sent."""


class RequestVote(_Message, frozen=True, tag="AskVote"):
    """A candidate's request for a vote."""

    last_term: int
    last_index: int


class Vote(_Message, frozen=True, tag="Vote"):
    """Grants a vote. A refusal is not sent."""


class TimeoutNow(_Message, frozen=True, tag="StandNow"):
    """Tells a follower to campaign at once, because the leader is transferring leadership to it."""


class NewerTerm(_Message, frozen=True, tag="NewerTerm"):
    """The answer to any message from an earlier term. It tells the sender the current term."""


class RequestChunk(_Message, frozen=True, tag="AskChunk"):
    """Asks the leader for the piece at `offset` of its snapshot at `index`."""

    index: int
    offset: int


class Chunk(_Message, frozen=True, tag="Chunk"):
    """A piece of the sender's snapshot: the one requested, or the first piece of a newer snapshot. It is empty at the
    end.
    """

    index: int
    offset: int
    data: bytes


class Unreadable(_Message, frozen=True, tag="Unreadable"):
    """Tells the leader that its snapshot failed verification, so that it makes a new one."""

    index: int


Transfer = RequestChunk | Chunk | Unreadable
"""The messages of a snapshot transfer. They are valid in any term, because a snapshot holds only committed entries."""

Message = Append | Appended | RequestPreVote | PreVote | RequestVote | Vote | TimeoutNow | NewerTerm | Transfer

_KINDS = {kind.__struct_config__.tag for kind in get_args(Message)}
_decode = msgspec.msgpack.Decoder(Message).decode


class _AnyMessage(msgspec.Struct, array_like=True):
    kind: str


def decode(body: bytes | msgspec.Raw) -> Message | None:
    """Decode a Raft message. Returns None for a kind of message that only a later release knows."""
    try:
        message: Message = _decode(body)
    except msgspec.ValidationError:
        if msgspec.msgpack.decode(body, type=_AnyMessage).kind in _KINDS:
            raise
        return None
    return message

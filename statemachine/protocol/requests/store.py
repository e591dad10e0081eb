"""The requests that read and write the state. They are apart, so that a short-lived client loads no others."""

from typing import Annotated

import msgspec

from statemachine.kernel.batch import Outcome, Proposal
from statemachine.model.kv.store import Entry
from statemachine.protocol.rpc import Request
from statemachine.protocol.types import Change
from transports.link import Identity

MAX_READS = 512


class Submit(Request[list[Outcome]], tag="Submit"):
    proposal: Proposal
    user: Identity | None = None
    """Filled in by the gateway. Its replica may lag, so the leader checks the user's role again."""


class Read(Request[bytes], tag="Read"):
    query: str
    arguments: msgspec.Raw
    stale: bool = False


class Reads(Request[list[Outcome]], tag="Reads"):
    """They share one question to the leader. Those for which the answer has no room are left off its end."""

    reads: Annotated[list[Read], msgspec.Meta(max_length=MAX_READS)]


class AwaitGrant(Request[int | None], tag="AwaitGrant"):
    """The token of a session that stands in line for a lock, once it has one. None if the session has ended."""

    session: str


class Barrier(Request[int], tag="Barrier"):
    """Answered once the gateway has applied every write that was acknowledged before."""


class Rows(msgspec.Struct):
    written: list[bytes]
    deleted: list[bytes]
    """Keys whose rows are gone, or no longer match."""
    more: bool


class Watch(Request[int], tag="Watch"):
    """Open a cursor over the row with this key or, with `index`, the rows with this value in it."""

    table: str
    index: str | None
    value: str


class NextRows(Request[Rows], tag="NextRows"):
    """The watched rows at first, and then those that have changed. Waits for a change."""

    cursor: int


class Scan(Request[int], tag="Scan"):
    """Open a cursor over the keys under a prefix, as they are now."""

    prefix: str
    start: str


class Entries(msgspec.Struct):
    entries: list[Entry]
    revision: int
    """The moment that the whole scan shows."""
    more: bool


class NextEntries(Request[Entries], tag="NextEntries"):
    cursor: int


class Changes(msgspec.Struct):
    changes: list[Change]
    through: int
    """There is no other change up to this revision."""
    more: bool


class NextChanges(Request[Changes], tag="NextChanges"):
    """The changes under a prefix after a revision. It waits `timeout` seconds for one."""

    prefix: str
    after: int
    timeout: float = msgspec.field(name="patience")


class Backup(Request[int], tag="Backup"):
    """Open a cursor over a backup file's bytes."""


class NextBytes(Request[bytes], tag="NextBytes"):
    """Empty at the end."""

    cursor: int


class CloseCursor(Request[None], tag="CloseCursor"):
    cursor: int

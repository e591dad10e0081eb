"""What the Raft engine keeps on disk, and the operations that it needs from a storage backend."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

import msgspec

from statemachine.kernel.errors import Halted

Entry = tuple[bytes, int, int]
"""A log entry as PySyncObj has it: a command, its index and its term. The command's first byte is its kind."""

Digest = tuple[int, str]
"""An entry's index, and the state's digest once that entry was applied. An empty digest erases the recorded one."""

REGULAR, NO_OP, VOTERS = b"\x00", b"\x01", b"\x02"
STUB = b"\xff"
"""The kind of an entry in memory whose command is only on disk. It is never saved or sent."""


def stub_of(entry: Entry) -> Entry:
    """Return a regular entry with its command replaced by that command's size. Any other is returned as it is."""
    command, index, term = entry
    return (STUB + len(command).to_bytes(4), index, term) if command[:1] == REGULAR else entry


def payload_of(entry: Entry) -> bytes | None:
    """Return the payload that the state machine must apply for an entry, or None for one of Raft's own entries."""
    if (kind := entry[0][:1]) == REGULAR:
        return entry[0][1:]
    if kind not in (NO_OP, VOTERS):
        raise Halted(
            f"the log's entry {entry[1]} is of a kind that this release does not know. Upgrade raftctl.",
            code="format_too_new",
        )
    return None


class Snapshot(msgspec.Struct, frozen=True):
    """The position in the log at which a snapshot was taken, and the voters then. Index 0 means no snapshot."""

    index: int = 0
    term: int = 0
    voters: tuple[str, ...] = ()


class HardState(msgspec.Struct, frozen=True):
    """Raft's durable state apart from the entries. It is saved atomically with them."""

    term: int = 0
    vote: str | None = None
    commit: int = 0
    last_index: int = 0
    snapshot: Snapshot = Snapshot()


class Storage(Protocol):
    """A disk for the Raft log and its snapshots.

    Every method raises `StorageError`, naming the file, for damage or a failed write. A write that fails for lack of
    space raises `DiskFull`. It has lost nothing, and may be tried again.
    """

    location: str
    """Where the data is stored, for use in messages."""

    @property
    def needs_erasure(self) -> bool:
        """Whether the disk still holds entries that the saved snapshot covers."""

    def load(self) -> tuple[HardState, list[Entry]]:
        """Return the hard state and the entries after its snapshot, as `stub_of` gives them. All are durable."""

    def read_entries(self, index: int, size: int) -> list[Entry]:
        """Return about `size` bytes of the saved entries from `index` on, which the saved snapshot must not cover."""

    def load_digests(self) -> dict[int, str]:
        """Return the saved digests by index. Those from before the snapshot may be missing."""

    def save(self, head: HardState, entries: list[Entry], digests: Sequence[Digest] = ()) -> None:
        """Durably and atomically store `head`, `entries` and `digests`, which replace any at their indexes."""

    def begin_save(
        self, head: HardState, entries: list[Entry], digests: Sequence[Digest]
    ) -> asyncio.Future[None] | None:
        """Start to store what `save` would, without holding up the event loop for more than a moment.

        Returns None if the save is complete already, and otherwise a future for its end. Only one save runs at a time.
        """

    def write_draft(self, offset: int, data: bytes) -> None:
        """Write bytes at an offset in the draft, which is the unfinished snapshot file. Offset 0 starts a new one."""

    def publish_draft(self, index: int) -> None:
        """Durably rename the draft to be the snapshot at `index`. It is used once a saved hard state names it."""

    def read_snapshot(self, index: int, offset: int, size: int) -> bytes:
        """Read `size` bytes of a snapshot from `offset`, or fewer at its end.

        Raises `ValueError` if the snapshot is encrypted and that part of it is damaged.
        """

    def prune_snapshots(self, keep: int) -> None:
        """Delete the draft, and every snapshot except the one at index `keep`."""

    def erase(self) -> None:
        """Remove every trace of the entries that the saved snapshot covers, and of truncated entries.

        This blocks, and may be called on a thread while saves go on.
        """

    def damaged_snapshot(self, index: int, cause: str) -> Exception:
        """Return the error with which to stop when this node's own snapshot fails verification."""

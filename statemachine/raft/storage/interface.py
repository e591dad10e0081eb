"""What the engine keeps on disk, and what it asks of the disk."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

import msgspec

from statemachine.kernel.errors import Halted

Entry = tuple[bytes, int, int]
"""A command, its index and its term, as PySyncObj has them. The command's first byte is its kind."""

Digest = tuple[int, str]
"""An entry's index, and the state's digest once that entry was applied. An empty digest erases the recorded one."""

REGULAR, NO_OP, VOTERS = b"\x00", b"\x01", b"\x02"


def payload_of(entry: Entry) -> bytes | None:
    """What the state machine is to apply. None for an entry of Raft's own."""
    if (kind := entry[0][:1]) == REGULAR:
        return entry[0][1:]
    if kind not in (NO_OP, VOTERS):
        raise Halted(f"the log's entry {entry[1]} is of a kind that this release does not know. Upgrade raftctl.")
    return None


class Snapshot(msgspec.Struct, frozen=True):
    """The point in the log that a snapshot stands for. Index 0 means that there is none."""

    index: int = 0
    term: int = 0
    voters: tuple[str, ...] = ()


class HardState(msgspec.Struct, frozen=True):
    """All that must be durable apart from the entries. It is saved with them, in one transaction."""

    term: int = 0
    vote: str | None = None
    commit: int = 0
    last_index: int = 0
    snapshot: Snapshot = Snapshot()


class Storage(Protocol):
    """Every method raises `StorageError`, naming the file, for damage or a failed write.

    A write that fails for lack of space raises `DiskFull`. It has changed nothing, and may be tried again.
    """

    location: str
    """Where the data is, for messages."""

    def load(self) -> tuple[HardState, list[Entry]]:
        """The head, and the entries after its snapshot. All that it returns is durable."""

    def load_digests(self) -> dict[int, str]:
        """The digests that were saved, by index. Those from before the snapshot may be gone."""

    def save(self, head: HardState, entries: list[Entry], digests: Sequence[Digest] = ()) -> None:
        """Durably and atomically store `head`, `entries` and `digests`, which replace any at their indexes."""

    def begin_save(
        self, head: HardState, entries: list[Entry], digests: Sequence[Digest]
    ) -> asyncio.Future[None] | None:
        """Save without holding up the event loop for more than a moment.

        Returns None if the save is complete already, and otherwise a future for its end. Only one save runs at a time.
        """

    def write_draft(self, offset: int, data: bytes) -> None:
        """Extend the snapshot that is being written. Offset 0 starts a new one."""

    def publish_draft(self, index: int) -> None:
        """Durably keep the draft as the snapshot at `index`. It counts once a saved head names it."""

    def read_snapshot(self, index: int, offset: int, size: int) -> bytes:
        """Up to `size` bytes: fewer only at the end."""

    def prune_snapshots(self, keep: int) -> None:
        """Delete all but one."""

    def damaged_snapshot(self, index: int, cause: str) -> Exception:
        """The error to stop with, when this node's own snapshot does not verify."""

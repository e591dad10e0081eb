"""What the engine keeps on disk, and what it asks of the disk."""

from typing import Protocol

import msgspec

from statemachine.kernel.errors import Halted

Entry = tuple[bytes, int, int]
"""A command, its index and its term, as PySyncObj has them. The command's first byte is its kind."""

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


class Head(msgspec.Struct, frozen=True):
    """All that must be durable apart from the entries. It is saved with them, in one transaction."""

    term: int = 0
    vote: str | None = None
    commit: int = 0
    last_index: int = 0
    snapshot: Snapshot = Snapshot()


class Storage(Protocol):
    """Every method raises `StorageError`, naming the file, for damage or a failed write."""

    def load(self) -> tuple[Head, list[Entry]]:
        """The head, and the entries after its snapshot. All that it returns is durable."""

    def save(self, head: Head, entries: list[Entry]) -> None:
        """Durably and atomically store `head` and `entries`, which replace any at their indexes."""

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

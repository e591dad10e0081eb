"""A simulated disk. What has not been synced is lost with the power."""

from collections.abc import Callable

from statemachine.kernel.errors import StorageError
from statemachine.raft.storage import Entry, Head


class Disk:
    """What survives a crash."""

    def __init__(self) -> None:
        self.head = Head()
        self.entries: dict[int, Entry] = {}
        self.snapshots: dict[int, bytes] = {}

    def term_at(self, index: int) -> int | None:
        return self.entries[index][2] if index in self.entries else None

    def holds(self, index: int, term: int | None) -> bool:
        return index <= self.head.snapshot.index or (term is not None and self.term_at(index) == term)

    def write(self, head: Head, entries: list[Entry]) -> None:
        self.entries.update((entry[1], entry) for entry in entries)
        if head.snapshot != self.head.snapshot or head.last_index < self.head.last_index:
            kept = range(head.snapshot.index + 1, head.last_index + 1)
            self.entries = {index: self.entries[index] for index in kept}
        self.head = head


class SimulatedStorage:
    """One process's use of a disk."""

    def __init__(self, disk: Disk) -> None:
        self.disk = disk
        self.powered = True
        self.before_sync: Callable[[], None] | None = None
        """Called in each save, when it is written and not yet durable."""
        self.after_sync: Callable[[], None] | None = None
        self._draft = b""

    def load(self) -> tuple[Head, list[Entry]]:
        return self.disk.head, [entry for _, entry in sorted(self.disk.entries.items())]

    def save(self, head: Head, entries: list[Entry]) -> None:
        if self.before_sync:
            self.before_sync()
        if self.powered:
            self.disk.write(head, entries)
        if self.after_sync:
            self.after_sync()

    def write_draft(self, offset: int, data: bytes) -> None:
        self._draft = self._draft[:offset] + data

    def publish_draft(self, index: int) -> None:
        if self.powered:
            self.disk.snapshots[index] = self._draft

    def read_snapshot(self, index: int, offset: int, size: int) -> bytes:
        if index not in self.disk.snapshots:
            raise self.damaged_snapshot(index, "it is missing")
        return self.disk.snapshots[index][offset : offset + size]

    def prune_snapshots(self, keep: int) -> None:
        if self.powered:
            self.disk.snapshots = {index: data for index, data in self.disk.snapshots.items() if index == keep}

    def damaged_snapshot(self, index: int, cause: str) -> Exception:
        return StorageError(f"snapshot {index} is damaged: {cause}")

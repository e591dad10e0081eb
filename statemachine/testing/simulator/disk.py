"""Simulated Raft storage. A write that has not been synced is lost when the node crashes."""

import asyncio
from collections.abc import Callable, Sequence

from statemachine.kernel.errors import DiskFull, StorageError
from statemachine.raft.storage.interface import Digest, Entry, HardState, stub_of
from statemachine.replica.block_storage import MemoryBlocks
from statemachine.runtime.concurrency import settle


class SimulatedDisk:
    """The Raft data that survives a simulated node's crash: its hard state, log entries, digests and snapshots."""

    def __init__(self) -> None:
        self.head = HardState()
        self.entries: dict[int, Entry] = {}
        self.digests: dict[int, str] = {}
        self.snapshots: dict[int, bytes] = {}
        self.needs_erasure = False
        self.blocks = MemoryBlocks()
        """The file store's blocks."""

    def term_at(self, index: int) -> int | None:
        return self.entries[index][2] if index in self.entries else None

    def holds(self, index: int, term: int | None) -> bool:
        """Return whether the disk has the entry at `index` with this term, or a snapshot that covers it."""
        return index <= self.head.snapshot.index or (term is not None and self.term_at(index) == term)

    def write(self, head: HardState, entries: list[Entry], digests: Sequence[Digest]) -> None:
        self.digests.update(digests)
        self.entries.update((entry[1], entry) for entry in entries)
        if head.snapshot != self.head.snapshot or head.last_index < self.head.last_index:
            self.needs_erasure |= any(index <= head.snapshot.index for index in self.entries)
            kept = range(head.snapshot.index + 1, head.last_index + 1)
            self.entries = {index: self.entries[index] for index in kept}
        self.head = head


class SimulatedStorage:
    """The Raft storage interface over a `SimulatedDisk`, for one process. Faults can make it slow or full."""

    location = "the simulated disk"

    def __init__(self, disk: SimulatedDisk) -> None:
        self.disk = disk
        self.powered = True
        self.delay = 0.0
        """How many seconds a save of the log takes."""
        self.is_full = False
        self.before_sync: Callable[[], None] | None = None
        """A callback that runs during each save, just before the data becomes durable."""
        self.after_sync: Callable[[], None] | None = None
        self._draft = b""

    @property
    def needs_erasure(self) -> bool:
        return self.disk.needs_erasure

    def load(self) -> tuple[HardState, list[Entry]]:
        return self.disk.head, [stub_of(entry) for _, entry in sorted(self.disk.entries.items())]

    def read_entries(self, index: int, size: int) -> list[Entry]:
        return [self.disk.entries[each] for each in range(index, min(index + 2, self.disk.head.last_index) + 1)]

    def load_digests(self) -> dict[int, str]:
        return dict(self.disk.digests)

    def begin_save(
        self, head: HardState, entries: list[Entry], digests: Sequence[Digest]
    ) -> asyncio.Future[None] | None:
        if not self.delay:
            self.save(head, entries, digests)
            return None
        loop = asyncio.get_running_loop()
        saved: asyncio.Future[None] = loop.create_future()

        def finish() -> None:
            try:
                self.save(head, entries, digests)
            except StorageError as error:
                settle(saved, error)
            settle(saved, None)

        loop.call_later(self.delay, finish)
        return saved

    def save(self, head: HardState, entries: list[Entry], digests: Sequence[Digest] = ()) -> None:
        if not self.powered:  # A slow save can end after a crash, and its callbacks must not crash the next process.
            return
        self._require_space()
        if self.before_sync:
            self.before_sync()
        if self.powered:
            self.disk.write(head, entries, digests)
        if self.after_sync:
            self.after_sync()

    def write_draft(self, offset: int, data: bytes) -> None:
        self._require_space()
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

    def erase(self) -> None:
        self._require_space()
        if self.powered:
            self.disk.needs_erasure = False

    def damaged_snapshot(self, index: int, cause: str) -> Exception:
        return StorageError(f"snapshot {index} is damaged: {cause}")

    def _require_space(self) -> None:
        if self.is_full:
            raise DiskFull(f"{self.location} is full")

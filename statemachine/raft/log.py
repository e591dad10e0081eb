"""The Raft log in memory, with the term, the vote and the voters. `LogWriter` saves its changes to disk.

The log may grow to a good part of the state's size, so only its latest commands stay in memory. An older entry is a
stub, which has its index and its term. Its command is read from the disk for a replay or a lagging follower.
"""

import msgspec

from statemachine.raft.storage.interface import NO_OP, STUB, VOTERS, Entry, HardState, Snapshot, Storage, stub_of

_ENTRY_OVERHEAD = 200
_READ_AHEAD = 2**20


def weight(entry: Entry) -> int:
    """Estimate the bytes that an entry takes in memory, or would take if it were not a stub."""
    command = entry[0]
    return (int.from_bytes(command[1:]) if command[:1] == STUB else len(command)) + _ENTRY_OVERHEAD


class Log:
    """A node's Raft log and hard state, and how much of them is durable."""

    entries: list[Entry]
    """The entries in memory. The first one only marks where the log starts."""
    first_index: int
    """The index just before the entries that can be sent to a follower. Only its term is known."""
    last_index: int
    growth: int
    """The weight of the entries after the snapshot."""
    resident: int
    """The weight of the entries after the snapshot and after the last stub."""
    _last_stub: int
    """The index after which no entry is a stub."""
    unsaved = 0
    """The estimated bytes of memory that the entries which are not yet on disk take."""
    save_seconds = 0.0
    """How many seconds the last save took."""
    _changes: list[tuple[int, tuple[str, ...]]]
    """Each membership change since the snapshot: its index, and the voters from then on."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._read_ahead: dict[int, Entry] = {}
        self._saved, entries = storage.load()
        self.term, self.vote, self.commit = self._saved.term, self._saved.vote, self._saved.commit
        self.snapshot = self._saved.snapshot
        self._restart_at(self.snapshot)
        for entry in entries:
            self.append(entry)
        self._last_stub, self.resident = self.last_index if entries else 0, 0
        self.synced_index = self.last_index
        """The last index up to which the disk is known to agree with this log."""
        self._saving_index = self.last_index
        """The value that `synced_index` will have when the current save ends."""
        self.unsaved = self._saving_weight = 0

    @property
    def voters(self) -> tuple[str, ...]:
        """The current voters. A change takes effect as soon as it is in the log, and is undone if it is truncated."""
        return self._changes[-1][1]

    @property
    def voters_index(self) -> int:
        """The index of the entry that last changed the voters."""
        return self._changes[-1][0]

    @property
    def former_voters(self) -> tuple[str, ...]:
        """The voters before the last change, or nothing once that change is known to have committed."""
        return self._changes[-2][1] if self.voters_index > self.commit else ()

    @property
    def term_is_synced(self) -> bool:
        return (self.term, self.vote) == (self._saved.term, self._saved.vote)

    @property
    def is_synced(self) -> bool:
        """Whether the disk has the whole log and hard state, apart from the commit index, which can be learnt again."""
        has_entries = self.synced_index == self.last_index == self._saved.last_index
        return has_entries and self.term_is_synced and self.snapshot_is_synced

    @property
    def snapshot_is_synced(self) -> bool:
        return self.snapshot is self._saved.snapshot

    @property
    def last_evicted(self) -> int:
        """The index up to which the next snapshot would leave no entry that could be sent to a follower."""
        return max(self._last_stub, self.snapshot.index)

    def term_at(self, index: int) -> int | None:
        return self.at(index)[2] if self.first_index <= index <= self.last_index else None

    def at(self, index: int) -> Entry:
        """Return an entry, which may be a stub."""
        if (position := index - self.first_index) < 0:
            raise IndexError(f"entry {index} is before the log's first, {self.first_index}")
        return self.entries[position]

    def read(self, index: int) -> Entry:
        """Return an entry with its command, reading that from the disk if need be."""
        entry = self.at(index)
        if index > self._last_stub or entry[0][:1] != STUB:
            return entry
        if (found := self._read_ahead.pop(index, None)) is None or found[2] != entry[2]:
            found, *later = self._storage.read_entries(index, _READ_AHEAD)
            self._read_ahead = {each[1]: each for each in later}
        assert found[1:] == entry[1:]
        return found

    def evict(self, through: int, keep: int) -> None:
        """Make stubs of the oldest entries up to `through` that are on disk, until `keep` bytes of others are left."""
        index, through = self.last_evicted, min(through, self.synced_index)
        while self.resident > keep and index < through:
            self._last_stub = index = index + 1
            self.resident -= weight(entry := self.at(index))
            self.entries[index - self.first_index] = stub_of(entry)

    def since(self, index: int, count: int | None = None) -> list[Entry]:
        """Return the entries from `index` on, which may be stubs."""
        start = index - self.first_index
        return [] if start < 0 else self.entries[start : None if count is None else start + count]

    def take(self, index: int, room: int) -> list[Entry]:
        """Return the entries from `index` on that fit in `room` bytes. The first is always returned."""
        entries: list[Entry] = []
        for position in range(index, self.last_index + 1):
            room -= weight(self.at(position))
            if room < 0 and entries:
                break
            entries.append(self.read(position))
        return entries

    def append(self, entry: Entry) -> None:
        if entry[1] != self.last_index + 1:
            raise IndexError(f"entry {entry[1]} does not follow the log's last, {self.last_index}")
        self.entries.append(entry)
        self.last_index += 1
        self.growth += (size := weight(entry))
        self.resident += size
        self.unsaved += size
        if entry[0][:1] == VOTERS:
            self._changes.append((entry[1], msgspec.msgpack.decode(entry[0][1:], type=tuple[str, ...])))

    def truncate(self, index: int) -> None:
        """Drop the entries from `index` on."""
        if index <= self.commit:
            raise IndexError(f"entry {index} has committed, so it cannot be dropped")
        self.growth -= sum(map(weight, self.since(index)))
        self.resident -= sum(map(weight, self.since(max(index, self._last_stub + 1))))
        self._last_stub = min(self._last_stub, index - 1)
        del self.entries[index - self.first_index :]
        self.last_index = self.entries[-1][1]
        self._changes = [change for change in self._changes if change[0] < index]
        self._distrust_disk_after(index - 1)

    def snapshot_at(self, index: int) -> Snapshot:
        """Describe a snapshot taken at `index`. It has the voters of that moment, as later changes may be undone."""
        return Snapshot(index, self.at(index)[2], [voters for at, voters in self._changes if at <= index][-1])

    def rebase(self, snapshot: Snapshot, keep_from: int) -> None:
        """Make the log start from a newer snapshot.

        If the log agrees with the snapshot, the entries from `keep_from` on are kept, except for stubs that it covers,
        as the disk will lose their commands. Otherwise all entries are dropped.
        """
        if self.term_at(snapshot.index) == snapshot.term:
            keep_from = max(keep_from, min(self._last_stub, snapshot.index))
            del self.entries[: max(0, keep_from - self.first_index)]
            self.first_index = self.entries[0][1]
            later = [change for change in self._changes if change[0] > snapshot.index]
            self._changes = [(snapshot.index, snapshot.voters), *later]
            self.growth = sum(map(weight, self.since(snapshot.index + 1)))
            self.resident = sum(map(weight, self.since(max(snapshot.index, self._last_stub) + 1)))
        else:
            self._distrust_disk_after(self.commit)
            self._restart_at(snapshot)
        self.snapshot = snapshot
        self.commit = max(self.commit, snapshot.index)

    def begin_save(self, room: int) -> tuple[HardState, list[Entry]]:
        """Return the hard state to save, and about `room` bytes of the entries that the disk lacks.

        The log may change while they are being saved.
        """
        start = max(self.synced_index, self.snapshot.index)
        entries = self.take(start + 1, room)
        last = self._saving_index = start + len(entries)
        self._saving_weight = self.unsaved if last == self.last_index else sum(map(weight, entries))
        return HardState(self.term, self.vote, min(self.commit, last), last, self.snapshot), entries

    def end_save(self, head: HardState, seconds: float) -> None:
        """Record that what `begin_save` returned is durable, and how many seconds that took."""
        self._saved, self.synced_index, self.save_seconds = head, self._saving_index, seconds
        self.unsaved -= self._saving_weight

    def _distrust_disk_after(self, index: int) -> None:
        self.synced_index, self._saving_index = min(self.synced_index, index), min(self._saving_index, index)

    def _restart_at(self, snapshot: Snapshot) -> None:
        self.entries = [(NO_OP, snapshot.index, snapshot.term)]
        self.first_index = self.last_index = snapshot.index
        self.growth = self.resident = self._last_stub = 0
        self._changes = [(snapshot.index, snapshot.voters)]

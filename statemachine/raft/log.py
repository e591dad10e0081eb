"""The log in memory, with the term, the vote and the voters. `LogWriter` takes its changes to the disk."""

import msgspec

from statemachine.raft.storage.interface import NO_OP, VOTERS, Entry, HardState, Snapshot, Storage

_ENTRY_OVERHEAD = 200


def weight(entry: Entry) -> int:
    """About what an entry costs in memory."""
    return len(entry[0]) + _ENTRY_OVERHEAD


class Log:
    entries: list[Entry]
    growth: int
    """The weight of the entries after the snapshot."""
    unsaved = 0
    """The weight of the entries that no save has stored yet."""
    save_seconds = 0.0
    """How long the last save took."""
    _changes: list[tuple[int, tuple[str, ...]]]

    def __init__(self, storage: Storage) -> None:
        self._saved, entries = storage.load()
        self.term, self.vote, self.commit = self._saved.term, self._saved.vote, self._saved.commit
        self.snapshot = self._saved.snapshot
        self._restart_at(self.snapshot)
        for entry in entries:
            self.append(entry)
        self.synced_index = self.last_index
        """The disk is known to agree with this log up to here."""
        self._saving_index = self.last_index
        """What `synced_index` becomes when the save that is under way has ended."""
        self.unsaved = self._saving_weight = 0

    @property
    def first_index(self) -> int:
        """The entry before those that can be sent. Only its term is of use."""
        return self.entries[0][1]

    @property
    def last_index(self) -> int:
        return self.entries[-1][1]

    @property
    def voters(self) -> tuple[str, ...]:
        """A change counts from when it is in the log, and is undone if it is truncated."""
        return self._changes[-1][1]

    @property
    def voters_index(self) -> int:
        """Where the voters were last changed."""
        return self._changes[-1][0]

    @property
    def former_voters(self) -> tuple[str, ...]:
        """The voters before the last change, for as long as that change is not known to have committed."""
        return self._changes[-2][1] if self.voters_index > self.commit else ()

    @property
    def term_is_synced(self) -> bool:
        return (self.term, self.vote) == (self._saved.term, self._saved.vote)

    @property
    def is_synced(self) -> bool:
        """Whether the disk has everything but the commit index, which can be learnt again."""
        has_entries = self.synced_index == self.last_index == self._saved.last_index
        return has_entries and self.term_is_synced and self.snapshot_is_synced

    @property
    def snapshot_is_synced(self) -> bool:
        return self.snapshot is self._saved.snapshot

    def term_at(self, index: int) -> int | None:
        return self.at(index)[2] if self.first_index <= index <= self.last_index else None

    def at(self, index: int) -> Entry:
        if (position := index - self.first_index) < 0:
            raise IndexError(f"entry {index} is before the log's first, {self.first_index}")
        return self.entries[position]

    def since(self, index: int, count: int | None = None) -> list[Entry]:
        start = index - self.first_index
        return [] if start < 0 else self.entries[start : None if count is None else start + count]

    def take(self, index: int, room: int) -> list[Entry]:
        """The entries from `index` on that fit in `room` bytes, or the first if even that does not fit."""
        entries: list[Entry] = []
        for position in range(index, self.last_index + 1):
            entry = self.at(position)
            room -= weight(entry)
            if room < 0 and entries:
                break
            entries.append(entry)
        return entries

    def append(self, entry: Entry) -> None:
        if entry[1] != self.last_index + 1:
            raise IndexError(f"entry {entry[1]} does not follow the log's last, {self.last_index}")
        self.entries.append(entry)
        self.growth += weight(entry)
        self.unsaved += weight(entry)
        if entry[0][:1] == VOTERS:
            self._changes.append((entry[1], msgspec.msgpack.decode(entry[0][1:], type=tuple[str, ...])))

    def truncate(self, index: int) -> None:
        """Drop the entries from `index` on."""
        if index <= self.commit:
            raise IndexError(f"entry {index} has committed, so it cannot be dropped")
        self.growth -= sum(map(weight, self.since(index)))
        del self.entries[index - self.first_index :]
        self._changes = [change for change in self._changes if change[0] < index]
        self._distrust_disk_after(index - 1)

    def snapshot_at(self, index: int) -> Snapshot:
        """Describe a snapshot at `index`. Later changes of voters may yet be undone, so they stay out."""
        return Snapshot(index, self.at(index)[2], [voters for at, voters in self._changes if at <= index][-1])

    def rebase(self, snapshot: Snapshot, keep_from: int) -> None:
        """Adopt a newer snapshot. If the log agrees with it, the entries from `keep_from` on stay."""
        if self.term_at(snapshot.index) == snapshot.term:
            del self.entries[: max(0, keep_from - self.first_index)]
            later = [change for change in self._changes if change[0] > snapshot.index]
            self._changes = [(snapshot.index, snapshot.voters), *later]
            self.growth = sum(map(weight, self.since(snapshot.index + 1)))
        else:
            self._distrust_disk_after(self.commit)
            self._restart_at(snapshot)
        self.snapshot = snapshot
        self.commit = max(self.commit, snapshot.index)

    def begin_save(self, room: int) -> tuple[HardState, list[Entry]]:
        """The next changes that the disk lacks, with about `room` bytes of entries. The log may change meanwhile."""
        start = max(self.synced_index, self.snapshot.index)
        entries = self.take(start + 1, room)
        last = self._saving_index = start + len(entries)
        self._saving_weight = self.unsaved if last == self.last_index else sum(map(weight, entries))
        return HardState(self.term, self.vote, min(self.commit, last), last, self.snapshot), entries

    def end_save(self, head: HardState, seconds: float) -> None:
        """Note that what `begin_save` returned is durable."""
        self._saved, self.synced_index, self.save_seconds = head, self._saving_index, seconds
        self.unsaved -= self._saving_weight

    def _distrust_disk_after(self, index: int) -> None:
        self.synced_index, self._saving_index = min(self.synced_index, index), min(self._saving_index, index)

    def _restart_at(self, snapshot: Snapshot) -> None:
        self.entries = [(NO_OP, snapshot.index, snapshot.term)]
        self.growth = 0
        self._changes = [(snapshot.index, snapshot.voters)]

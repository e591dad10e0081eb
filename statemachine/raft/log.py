"""The log in memory, with the term, the vote and the voters. It reaches the disk only in `sync`."""

import msgspec

from statemachine.raft.storage import NO_OP, VOTERS, Entry, Head, Snapshot, Storage

_ENTRY_OVERHEAD = 200


def weight(entry: Entry) -> int:
    """About what an entry costs in memory."""
    return len(entry[0]) + _ENTRY_OVERHEAD


class Log:
    entries: list[Entry]
    growth: int
    """The weight of the entries after the snapshot."""
    _changes: list[tuple[int, tuple[str, ...]]]

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._saved, entries = storage.load()
        self.term, self.vote, self.commit = self._saved.term, self._saved.vote, self._saved.commit
        self.snapshot = self._saved.snapshot
        self._restart_at(self.snapshot)
        for entry in entries:
            self.append(entry)
        self._synced_index = self.last_index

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
    def term_is_synced(self) -> bool:
        return (self.term, self.vote) == (self._saved.term, self._saved.vote)

    @property
    def voters_are_synced(self) -> bool:
        return self.voters_index <= self._synced_index

    def term_at(self, index: int) -> int | None:
        return self.at(index)[2] if self.first_index <= index <= self.last_index else None

    def at(self, index: int) -> Entry:
        return self.entries[index - self.first_index]

    def since(self, index: int, count: int | None = None) -> list[Entry]:
        start = index - self.first_index
        return [] if start < 0 else self.entries[start : None if count is None else start + count]

    def append(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.growth += weight(entry)
        if entry[0][:1] == VOTERS:
            self._changes.append((entry[1], msgspec.msgpack.decode(entry[0][1:], type=tuple[str, ...])))

    def truncate(self, index: int) -> None:
        """Drop the entries from `index` on."""
        self.growth -= sum(map(weight, self.since(index)))
        del self.entries[index - self.first_index :]
        self._changes = [change for change in self._changes if change[0] < index]
        self._synced_index = min(self._synced_index, index - 1)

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
            self._synced_index = max(self._synced_index, snapshot.index)
        else:
            self._restart_at(snapshot)
        self.snapshot = snapshot
        self.commit = max(self.commit, snapshot.index)

    def sync(self) -> None:
        """Make everything durable, in one transaction. The commit index only rides along: it can be learnt again."""
        if (
            self._synced_index == self.last_index == self._saved.last_index
            and self.term_is_synced
            and self.snapshot is self._saved.snapshot
        ):
            return
        head = Head(self.term, self.vote, self.commit, self.last_index, self.snapshot)
        self._storage.save(head, self.since(self._synced_index + 1))
        self._saved, self._synced_index = head, self.last_index

    def _restart_at(self, snapshot: Snapshot) -> None:
        self.entries = [(NO_OP, snapshot.index, snapshot.term)]
        self.growth = 0
        self._changes = [(snapshot.index, snapshot.voters)]
        self._synced_index = snapshot.index

"""The engine's timers and bounds. Tests shrink them, to reach rare paths often."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    heartbeat: float = 0.3
    election_timeout: float = 1.0
    """A follower that hears no leader stands after one to two of these."""
    message_bytes: int = 2**20
    """Entries in one message, unless a single entry is larger."""
    window_bytes: int = 4 * 2**20
    """Entries sent to one follower and not yet acknowledged. Also the most that one save writes."""
    unsaved_bytes: int = 64 * 2**20
    """Entries that wait for a slow disk. Past this, a leader appends no more, and a follower stops answering."""
    slow_save: float = 0.5
    """A disk is reported as slow if a save takes this long. A leader that is this far behind a follower hands over."""
    max_uncommitted: int = 4
    """Entries in flight. Proposals wait behind them, and so share the next entry."""
    compaction_bytes: int = 32 * 2**20
    """The log is compacted when it has grown by this much, or by half the state's size if that is more."""
    chunk_bytes: int = 2**20
    """One piece of a snapshot in transit."""

    @property
    def quorum_timeout(self) -> float:
        """A leader that has not heard from a quorum for this long steps down."""
        return 1.5 * self.election_timeout

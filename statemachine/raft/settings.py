"""The engine's timers and size limits. Tests make them small, to reach rare paths often."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """The Raft engine's timeouts, in seconds, and its size limits."""

    heartbeat: float = 0.3
    election_timeout: float = 1.0
    """A follower campaigns after it has heard from no leader for between one and two times this long."""
    message_bytes: int = 2**20
    """The most bytes of entries in one message, unless a single entry is larger."""
    window_bytes: int = 4 * 2**20
    """The most bytes of unacknowledged entries sent to one follower, and the most that one save writes."""
    unsaved_bytes: int = 64 * 2**20
    """The most bytes of entries that may wait for a slow disk. Past it, a node takes no more entries."""
    slow_save: float = 0.5
    """A disk is reported as slow if a save takes this long. A leader that is this far behind a follower hands over."""
    max_uncommitted: int = 4
    """The most entries that may be uncommitted at once. Further proposals wait, and then share one entry."""
    compaction_bytes: int = 32 * 2**20
    """The log is compacted when it has grown by this much, or by half the state's size if that is more."""
    chunk_bytes: int = 2**20
    """The size of each piece in which a snapshot is sent."""

    @property
    def quorum_timeout(self) -> float:
        """A leader that has not heard from a quorum for this long steps down."""
        return 1.5 * self.election_timeout

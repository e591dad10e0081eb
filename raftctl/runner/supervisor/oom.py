"""The kernel's out-of-memory killer: making it pick tasks first, and counting what it has killed."""

import contextlib
import time

SCORE_ADJUSTMENT = 1000
"""The highest. With any less, a daemon that holds most of the memory would still outrank a small task."""
_SAMPLE_INTERVAL = 5.0


def raise_score(pid: int | str = "self") -> None:
    """Raising the score needs no privilege, and children inherit it. A sandbox may refuse, which stops no task."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "w") as file:
        file.write(str(SCORE_ADJUSTMENT))


def count_kills(counter: str | None) -> int:
    """`counter` is /proc/vmstat, or a cgroup's `memory.oom_control` or `memory.events`."""
    if counter:
        with contextlib.suppress(OSError), open(counter) as file:
            return sum(int(line.split()[1]) for line in file if line.startswith("oom_kill "))
    return 0


class RecentKills:
    """Follows a counter that other processes share, so that only kills close to a payload's end count as evidence."""

    def __init__(self, counter: str | None) -> None:
        self._counter = counter
        self._older = self._newer = count_kills(counter)
        self.due = time.monotonic() + _SAMPLE_INTERVAL

    def step(self) -> None:
        """Two samples are kept, because a large process takes a while to die after it has been counted."""
        if time.monotonic() >= self.due:
            self._older, self._newer = self._newer, count_kills(self._counter)
            self.due = time.monotonic() + _SAMPLE_INTERVAL

    def span(self) -> tuple[int, int]:
        """The counter's value five to ten seconds ago, or at the task's start, and its value now."""
        return self._older, count_kills(self._counter)

"""Enforces a task's memory limit by watching its processes, on a node that has no memory cgroup to do that.

A task's use is the memory of its processes that the kernel could not simply drop: their anonymous and shared memory,
in RAM or in swap. Mapped files do not count, since a cgroup would reclaim those before it killed anything. Over the
limit, the largest process is killed, as the kernel would do.

Killing a task that is within its limit would be worse than killing one late, so the measurement errs on the low side:

- The quick figures in /proc/PID/status count a page once for each process that shares it, as forked workers do. When
  their sum is over the limit, the slower /proc/PID/smaps_rollup, which divides each page among its users, decides.
- Processes are read one after another, while they fork and exit. So a sum must be over the limit twice in a row, for
  the same processes.
- Between `vfork` and `exec`, a child reports all of its parent's memory as its own. Such a child is left out.
"""

import contextlib
import os
import signal
import time

from raftctl.runner.linux import processes

_NEVER = float("inf")
_SHORTEST_POLL, _LONGEST_POLL = 0.02, 1.0
_FASTEST_GROWTH = 2**30
"""The bytes that a task is assumed to take in one second, which decides how soon it could reach its limit."""
_PAUSE_FACTOR = 50
"""The least ratio of the pause after a check to the CPU time that the check took."""
_RESIDENT = b"RssAnon:", b"RssShmem:", b"VmSwap:"
_PROPORTIONAL = b"Pss_Anon:", b"Pss_Shmem:", b"SwapPss:"
_STATE, _FLAGS = 3, 9
"""The numbers of two fields of /proc/PID/stat."""
_FORKED_WITHOUT_EXEC = 0x40


class MemoryWatcher:
    """Checks the memory of this process's descendants against a limit. With a limit of 0, it does nothing."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._suspects: set[int] = set()
        """The processes of the last check, if they were over the limit together."""
        self._dying: set[int] = set()
        self.kills = 0
        self.due = time.monotonic() + _SHORTEST_POLL if limit else _NEVER
        """The monotonic time at which `step` has something to do."""

    def step(self) -> None:
        """Check the task's memory if a check is due, and kill its largest process if it is over the limit."""
        if time.monotonic() < self.due:
            return
        began = time.process_time()
        pids = set(processes.walk(processes.children(os.getpid())))
        self._dying &= pids
        sizes = {pid: _read_size(pid, "status", _RESIDENT) or 0 for pid in pids - self._dying}
        if sum(sizes.values()) > self._limit:
            sizes = {pid: own_share(pid, resident, _PROPORTIONAL) for pid, resident in sizes.items()}
        room = self._limit - sum(sizes.values())
        if sum(size for pid, size in sizes.items() if pid in self._suspects) > self._limit:
            self._kill_largest(sizes)
        pause = max(_SHORTEST_POLL, min(room / _FASTEST_GROWTH, _LONGEST_POLL))
        if room >= 0 or self._suspects:  # The check that confirms an excess is not put off.
            pause = max(pause, _PAUSE_FACTOR * (time.process_time() - began))
        self._suspects = set(sizes) if room < 0 else set()
        self.due = time.monotonic() + pause

    def _kill_largest(self, sizes: dict[int, int]) -> None:
        largest, roots = max(sizes, key=sizes.__getitem__), processes.children(os.getpid())
        if any(processes.signal_tree(root, signal.SIGKILL, largest.__eq__) for root in roots):
            self._dying.add(largest)
            self.kills += 1


def own_share(pid: int, resident: int, fields: tuple[bytes, ...]) -> int:
    """Return a process's share of these fields of its memory, or `resident` if it does not let that be read."""
    if _may_be_in_vfork(pid):
        return 0
    share = _read_size(pid, "smaps_rollup", fields)
    return resident if share is None else share


def _read_size(pid: int, name: str, fields: tuple[bytes, ...]) -> int | None:
    """Return the sum in bytes of these fields of a file in /proc/PID: 0 if it has exited, and None if not allowed."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return 1024 * sum(int(line.split()[1]) for line in file if line.startswith(fields))
    except PermissionError:
        return None
    except OSError:
        return 0


def _has_run_exec(pid: int) -> bool:
    with contextlib.suppress(OSError, KeyError):
        return not int(processes.stat_fields(pid)[_FLAGS]) & _FORKED_WITHOUT_EXEC
    return False


def _may_be_in_vfork(pid: int) -> bool:
    """Return whether a process has not run `exec` yet, and its parent has a thread that waits as `vfork` does."""
    if _has_run_exec(pid):
        return False
    parent = processes.parent_of(pid)
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{parent}/task"):
            with contextlib.suppress(OSError, KeyError):
                if processes.stat_fields(f"{parent}/task/{thread}")[_STATE] == b"D":
                    return True
    return False

"""Measures the CPU time and the peak memory of a task's processes, including its sidecars.

CPU time is the kernel's total for the children that the supervisor has reaped, which includes all of their
descendants. That misses a process that nobody waited for, as when a container is killed. So a task's cgroup is read
too, if it has one, and the larger figure counts.

Peak memory is the most that the task's processes had resident together, with a shared page counted once. A cgroup's
own peak is not used, because it includes the page cache: a task that only copied a large file would seem to need that
much memory. The figure is the largest of three, none of which can be too high:

- The sum over the task's processes, which is sampled.
- The peak of each process so far, which the kernel keeps, and which is read at each sample.
- The peak of the largest process that was reaped. The kernel includes what a process held before `exec`, which is a
  copy of the supervisor, or runc. So this figure counts only if it is larger than those could be.
"""

import contextlib
import os
import resource
import time

from raftctl.runner.linux import libc, processes
from raftctl.runner.supervisor import memory

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 2.0
_AGE_PER_PAUSE = 4
"""The ratio of a task's age to the pause before its next sample."""
_PAUSE_FACTOR = 100
"""The least ratio of the pause after a sample to the CPU time that the sample took."""
_SET_UP_MEMORY, _RUNC_MEMORY = 2 * 2**20, 48 * 2**20
"""The most that a forked child adds to the supervisor's memory before `exec`, and the most that runc takes."""
_PEAK, _RESIDENT, _PROPORTIONAL = b"VmHWM:", b"VmRSS:", (b"Pss:",)
_RUNC_INIT = b"Name:\trunc:["


class UsageMeter:
    """Keeps account of what this process's descendants use. Call `start` once they have run `exec`."""

    def __init__(self, cgroups: list[str], *, is_container: bool) -> None:
        self._cgroups, self._is_container = cgroups, is_container
        self._peak, self._started_at = 0, 0.0
        self._reaped_seconds, self._reaped_peak = 0.0, 0
        self.due = float("inf")
        """The monotonic time at which `step` has something to do."""

    def start(self, payload: int) -> None:
        """Begin to sample. The payload is read at once, since it may not live until the first sample."""
        self._started_at = time.monotonic()
        self.due = self._started_at + _SHORTEST_PAUSE
        if not self._is_container:
            self._peak = _sizes(payload)[0]

    def add_reaped(self, usage: resource.struct_rusage) -> None:
        """Count what a child that has been reaped used."""
        self._reaped_seconds += usage.ru_utime + usage.ru_stime
        self._reaped_peak = max(self._reaped_peak, 1024 * usage.ru_maxrss)

    def step(self) -> None:
        """Sample the task's memory if a sample is due."""
        if time.monotonic() < self.due:
            return
        began = time.process_time()
        roots = processes.children(os.getpid())
        # In a container task, each child of the supervisor is runc.
        sizes = {pid: _sizes(pid) for pid in processes.walk(roots) if not (self._is_container and pid in roots)}
        self._peak = max([self._peak, *(peak for peak, _ in sizes.values())])
        if sum(resident for _, resident in sizes.values()) > self._peak:
            shares = {pid: memory.own_share(pid, size, _PROPORTIONAL) for pid, (_, size) in sizes.items() if size}
            # The pages of a process that has exited meanwhile may be in the share of another that was read later.
            self._peak = max(self._peak, sum(share for pid, share in shares.items() if _sizes(pid)[1]))
        now = time.monotonic()
        pause = max(_SHORTEST_PAUSE, min((now - self._started_at) / _AGE_PER_PAUSE, _LONGEST_PAUSE))
        self.due = now + max(pause, _PAUSE_FACTOR * (time.process_time() - began))

    def totals(self) -> dict[str, object]:
        """Return the task's CPU time in seconds and its peak memory in bytes, as fields of the claim file."""
        cpu_seconds = max([self._reaped_seconds, *map(_cpu_seconds, self._cgroups)])
        inherited = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + _SET_UP_MEMORY
        if self._reaped_peak > max(inherited, _RUNC_MEMORY * self._is_container):
            self._peak = max(self._peak, self._reaped_peak)
        return {"cpu_seconds": round(cpu_seconds, 3), "peak_memory": self._peak}


def _sizes(pid: int) -> tuple[int, int]:
    """Return a process's peak and present resident bytes. Both are 0 if it has exited, or is a stage of runc."""
    with contextlib.suppress(OSError):
        if not (status := libc.read_file(f"/proc/{pid}/status")).startswith(_RUNC_INIT) and b"\n" + _PEAK in status:
            peak, resident = (int(status.partition(b"\n" + name)[2].split(None, 1)[0]) for name in (_PEAK, _RESIDENT))
            return 1024 * peak, 1024 * resident
    return 0, 0


def _cpu_seconds(cgroup: str) -> float:
    """Return the CPU time of a cgroup of version 1 or 2, or 0 if its hierarchy does not count that."""
    with contextlib.suppress(OSError):
        return int(libc.read_file(f"{cgroup}/cpuacct.usage")) / 1e9
    with contextlib.suppress(OSError):
        lines = libc.read_file(f"{cgroup}/cpu.stat").splitlines()
        return sum(int(line.split()[1]) for line in lines if line.startswith(b"usage_usec ")) / 1e6
    return 0

"""Measures free disk space and tasks' use of it, and finds the task that is filling a file system.

The daemon uses this for all of its tasks. A supervisor uses it for its own task's limit, and while no daemon is there.

A file system has two resources, bytes and inodes, and each has three levels. Below `low` the node starts no task.
Below half of that it is critical, and the task that is filling it is stopped. Below an eighth it counts as full.

Size alone does not show which task is to blame, since a large one may have written nothing for days. So the tasks are
measured whenever the free space has changed by much, and a critical level is compared with those samples. If the tasks'
growth explains at least half of the loss, the one that grew most is to blame. Otherwise none is. Nor is any to blame if
something else took most of what was lost since the last sample, however much the tasks had grown before that.
"""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections import Counter

from raftctl.runner.linux import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator, Iterable, Iterator
    from typing import Any

BYTES, INODES = "bytes", "inodes"
Resource = tuple[int, str]
"""A file system's device number, and `BYTES` or `INODES`."""

_LOW = {BYTES: 512 * 2**20, INODES: 10_000}
"""Or a tenth of a small file system. `statemachine.node.free_space` has the same levels for the status check."""
_FASTEST_WRITER = {BYTES: 4 * 2**30, INODES: 200_000}
"""For each second."""
_SHORTEST_POLL, _LONGEST_POLL = 0.02, 2.0
_SHORTAGE_POLL = 0.1
_REST_FACTOR = 20
"""A measurement is followed by a pause that is this many times as long, which bounds the share of CPU that it takes."""
_FILES_PER_STEP = 256


class Level:
    """How much of one resource is free."""

    def __init__(self, kind: str, free: int, total: int) -> None:
        self.kind, self.free, self.low = kind, free, min(_LOW[kind], total // 10)
        self.is_low, self.is_critical, self.is_full = (free < self.low // part for part in (1, 2, 8))


def levels(folders: Iterable[str]) -> dict[Resource, Level]:
    """The levels of the file systems that these folders are on. A folder that is missing is left out."""
    found = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            device, counts = os.stat(folder).st_dev, os.statvfs(folder)
            found[device, BYTES] = Level(BYTES, counts.f_bavail * counts.f_frsize, counts.f_blocks * counts.f_frsize)
            found[device, INODES] = Level(INODES, counts.f_favail, counts.f_files)
    return found


def poll_interval(found: dict[Resource, Level]) -> float:
    """How long the fastest writer would take to reach a critical level, within bounds."""
    times = (
        _SHORTAGE_POLL if each.is_low else (each.free - each.low // 2) / _FASTEST_WRITER[each.kind]
        for each in found.values()
        if each.low
    )
    return max(_SHORTEST_POLL, min([_LONGEST_POLL, *times]))


class Usage:
    """What one task takes of each resource."""

    def __init__(self) -> None:
        self.own: Counter[Resource] = Counter()
        """What is freed with the task: its directory, its container's layer, and deleted files that it has open."""
        self.shared: Counter[Resource] = Counter()
        """What others may have written too: its dir disks, and other files that it has open for writing."""
        self.written = 0
        """The bytes that its processes have written to anything."""

    @property
    def own_bytes(self) -> int:
        return sum(amount for (_, kind), amount in self.own.items() if kind == BYTES)

    def growth(self, before: Usage, resource: Resource) -> int:
        """Shared files count only as far as the task can have written them."""
        shared = min(self.shared[resource] - before.shared[resource], self.written - before.written)
        return max(0, self.own[resource] - before.own[resource] + max(0, shared))


def measure(storage: dict[str, Any], supervisor: int) -> Generator[None, None, Usage]:
    """Measure a task. `storage` is that of its launch. This yields often, so that a supervisor can go on serving."""
    usage, open_files = Usage(), dict[tuple[int, int], os.stat_result]()
    for pid in processes.walk([supervisor]):
        usage.written += _bytes_written(pid)
        open_files |= {(each.st_dev, each.st_ino): each for each in _files_open_for_writing(pid)}
        yield
    folders = [(folder, usage.own, 0) for folder in storage["folders"]]
    folders += [(folder, usage.own, storage["prepared_at"]) for folder in storage["layers"]]
    folders += [(folder, usage.shared, 0) for folder in storage["disks"]]
    for folder, counter, changed_since in folders:
        for number, found in enumerate(_walk(folder)):
            open_files.pop((found.st_dev, found.st_ino), None)
            if found.st_ctime >= changed_since:  # A layer may be a copy of the whole image.
                _count(found, counter)
            if number % _FILES_PER_STEP == 0:
                yield
    devices = {device for device, _ in usage.own}
    for found in open_files.values():
        _count(found, usage.own if not found.st_nlink and found.st_dev in devices else usage.shared)
    return usage


def measure_now(storage: dict[str, Any], supervisor: int) -> Usage:
    steps = measure(storage, supervisor)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        usage: Usage = end.value
        return usage


def rest_after(began: float) -> float:
    """How long to wait after a measurement that began at this monotonic time."""
    return _REST_FACTOR * (time.monotonic() - began)


class UsageHistory:
    """Earlier samples of each resource, from which the task that is filling it can be told."""

    def __init__(self) -> None:
        self._samples: dict[Resource, list[tuple[int, dict[str, Usage]]]] = {}
        """The last from when there was ample room, and the last since then. Each has what was free."""
        self._was_critical = False
        self._rest_until = 0.0

    def is_due(self, found: dict[Resource, Level]) -> bool:
        """Whether the tasks should be measured now. A level that has just become critical does not wait."""
        is_critical = any(level.is_critical for level in found.values())
        if time.monotonic() < self._rest_until:
            return is_critical and not self._was_critical
        return is_critical or any(self._has_moved(*each) for each in found.items())

    def add(self, found: dict[Resource, Level], usages: dict[str, Usage], rest: float = 0) -> str | None:
        """Record a measurement, and return the task that is to blame for a critical level, if any."""
        self._was_critical = any(level.is_critical for level in found.values())
        self._rest_until = time.monotonic() + max(rest, _SHORTAGE_POLL)
        culprit = None
        for resource, level in found.items():
            samples = self._samples.setdefault(resource, [])
            if level.is_critical and samples:
                culprit = culprit or self._culprit(resource, level, usages)
            else:
                samples[0 if _is_ample(level) else 1 :] = [(level.free, usages)]
        return culprit

    def adopt(self, task: str, used: Usage) -> None:
        """A task that is older than the samples has not grown by all that it has. Its first measurement stands in."""
        for samples in self._samples.values():
            for _, before in samples:
                before.setdefault(task, used)

    def _has_moved(self, resource: Resource, level: Level) -> bool:
        if not (samples := self._samples.get(resource)):
            return True
        return abs(level.free - samples[-1][0]) > max(level.low // 4, level.free // 8)

    def _culprit(self, resource: Resource, level: Level, usages: dict[str, Usage]) -> str | None:
        def growth_since(before: dict[str, Usage]) -> dict[str, int]:
            return {task: now.growth(before.get(task) or Usage(), resource) for task, now in usages.items()}

        changes = [(free - level.free, growth_since(before)) for free, before in self._samples[resource]]
        last_loss, last_grown = changes[-1]
        if sum(last_grown.values()) <= last_loss // 2:
            return None
        for loss, grown in changes:
            if sum(grown.values()) > max(loss // 2, level.low // 4):
                return max(grown, key=grown.__getitem__)
        return None


def _is_ample(level: Level) -> bool:
    return level.free >= 2 * level.low


def _count(found: os.stat_result, counter: Counter[Resource]) -> None:
    """Each name of a file with hard links gets its share, so they add up to the file once."""
    names = 1 if stat.S_ISDIR(found.st_mode) else max(1, found.st_nlink)
    counter[found.st_dev, BYTES] += found.st_blocks * 512 // names
    counter[found.st_dev, INODES] += names == 1


def _walk(top: str) -> Iterator[os.stat_result]:
    """Everything in a folder. It follows no link, stays on one file system, and leaves out what it cannot read."""
    try:
        device, pending = os.stat(top).st_dev, [top]
    except OSError:
        return
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if (found := entry.stat(follow_symlinks=False)).st_dev == device:
                        if stat.S_ISDIR(found.st_mode):
                            pending.append(entry.path)
                        yield found


def _files_open_for_writing(pid: int) -> Iterator[os.stat_result]:
    """The permissions of a link in /proc/PID/fd say how the file was opened. A deleted file counts however it was."""
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
        for link in links:
            with contextlib.suppress(OSError):
                is_writable = link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR
                if (is_writable or os.readlink(link).endswith(" (deleted)")) and link.is_file():
                    yield link.stat()


def _bytes_written(pid: int) -> int:
    """The kernel adds in the children that the process has reaped."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/io") as file:
        return sum(int(line.split()[1]) for line in file if line.startswith("wchar:"))
    return 0

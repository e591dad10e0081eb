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
"""One resource of one file system: the device number, and either `BYTES` or `INODES`."""

_LOW = {BYTES: 512 * 2**20, INODES: 10_000}
"""The free amount below which each resource is low, or a tenth of the file system's total if that is less.

`statemachine.node.free_space` uses the same levels for the status check.
"""
_FASTEST_WRITER = {BYTES: 4 * 2**30, INODES: 200_000}
"""The most of each resource that a task is assumed to use up in one second."""
_SHORTEST_POLL, _LONGEST_POLL = 0.02, 2.0
_SHORTAGE_POLL = 0.1
_PAUSE_FACTOR = 20
"""The ratio of the pause after a measurement to the measurement's duration. It bounds the CPU that measuring takes."""
_FILES_PER_STEP = 256


class Level:
    """How much of one resource is free, and whether that counts as low, critical or full."""

    def __init__(self, kind: str, free: int, total: int) -> None:
        self.kind, self.free, self.low = kind, free, min(_LOW[kind], total // 10)
        self.is_low, self.is_critical, self.is_full = (free < self.low // part for part in (1, 2, 8))


def levels(folders: Iterable[str]) -> dict[Resource, Level]:
    """Return the levels of the file systems that these folders are on. A folder that is missing is left out."""
    found = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            device, counts = os.stat(folder).st_dev, os.statvfs(folder)
            found[device, BYTES] = Level(BYTES, counts.f_bavail * counts.f_frsize, counts.f_blocks * counts.f_frsize)
            found[device, INODES] = Level(INODES, counts.f_favail, counts.f_files)
    return found


def poll_interval(found: dict[Resource, Level]) -> float:
    """Return the time until the next check of free space: about how long a fast writer needs to nearly fill a disk."""
    times = (
        _SHORTAGE_POLL if each.is_low else (each.free - each.low // 2) / _FASTEST_WRITER[each.kind]
        for each in found.values()
        if each.low
    )
    return max(_SHORTEST_POLL, min([_LONGEST_POLL, *times]))


class Usage:
    """How much of each resource one task uses."""

    def __init__(self) -> None:
        self.own: Counter[Resource] = Counter()
        """The space that is freed with the task: its directory, its container's layer, and its open deleted files."""
        self.shared: Counter[Resource] = Counter()
        """The space in the task's dir disks and in other files that it is writing, which other tasks may share."""
        self.written = 0
        """The number of bytes that the task's processes have written to anything."""

    @property
    def own_bytes(self) -> int:
        return sum(amount for (_, kind), amount in self.own.items() if kind == BYTES)

    def growth(self, before: Usage, resource: Resource) -> int:
        """Return how much the task has grown since `before`. Shared files count only up to the bytes that it wrote."""
        shared = min(self.shared[resource] - before.shared[resource], self.written - before.written)
        return max(0, self.own[resource] - before.own[resource] + max(0, shared))


def measure(storage: dict[str, Any], supervisor: int) -> Generator[None, None, Usage]:
    """Measure a task's usage, given the `storage` of its launch and its supervisor's process ID.

    The generator yields often, so that a supervisor can go on serving its pipes, and finally returns the usage.
    """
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
    """Run `measure` to its end, and return the usage."""
    steps = measure(storage, supervisor)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        usage: Usage = end.value
        return usage


def pause_after(began: float) -> float:
    """Return how long to wait after a measurement that began at this monotonic time and has just finished."""
    return _PAUSE_FACTOR * (time.monotonic() - began)


class UsageHistory:
    """Earlier samples of each resource, which show which task is filling it."""

    def __init__(self) -> None:
        self._samples: dict[Resource, list[tuple[int, dict[str, Usage]]]] = {}
        """For each resource, the last sample with ample room and the last one since, as (free, usage by task)."""
        self._was_critical = False
        self._paused_until = 0.0

    def is_due(self, found: dict[Resource, Level]) -> bool:
        """Return whether to measure the tasks now. They are measured early if free space has just become critical."""
        is_critical = any(level.is_critical for level in found.values())
        if time.monotonic() < self._paused_until:
            return is_critical and not self._was_critical
        return is_critical or any(self._has_moved(*each) for each in found.items())

    def add(self, found: dict[Resource, Level], usages: dict[str, Usage], pause: float = 0) -> str | None:
        """Record a measurement, and return the task that has made free space critically low, if any."""
        self._was_critical = any(level.is_critical for level in found.values())
        self._paused_until = time.monotonic() + max(pause, _SHORTAGE_POLL)
        culprit = None
        for resource, level in found.items():
            samples = self._samples.setdefault(resource, [])
            if level.is_critical and samples:
                culprit = culprit or self._culprit(resource, level, usages)
            else:
                samples[0 if _is_ample(level) else 1 :] = [(level.free, usages)]
        return culprit

    def adopt(self, task: str, used: Usage) -> None:
        """Add an adopted task's first measurement to the earlier samples, so that its size is not taken for growth."""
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
    """Add a file's bytes and inode to a counter. Each hard link counts for its share of the bytes."""
    names = 1 if stat.S_ISDIR(found.st_mode) else max(1, found.st_nlink)
    counter[found.st_dev, BYTES] += found.st_blocks * 512 // names
    counter[found.st_dev, INODES] += names == 1


def _walk(top: str) -> Iterator[os.stat_result]:
    """Yield the status of everything readable in a folder, without following links or leaving its file system."""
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
    """Yield the status of the files that a process has open for writing, and of its open deleted files.

    The permissions of a link in /proc/PID/fd show how the file was opened.
    """
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
        for link in links:
            with contextlib.suppress(OSError):
                is_writable = link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR
                if (is_writable or os.readlink(link).endswith(" (deleted)")) and link.is_file():
                    yield link.stat()


def _bytes_written(pid: int) -> int:
    """Return the number of bytes written by a process and by the children that it has reaped."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/io") as file:
        return sum(int(line.split()[1]) for line in file if line.startswith("wchar:"))
    return 0

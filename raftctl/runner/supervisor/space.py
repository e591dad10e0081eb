"""Lets a supervisor watch its task's use of disk space, and delete the task's files.

The supervisor always enforces the task's own limit. It watches for a file system filling up only while no daemon is
connected, because a daemon does that better: it can compare all of the node's tasks.
"""

from __future__ import annotations

import contextlib
import os
import time

from raftctl.runner.supervisor import protocol, usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from raftctl.runner.supervisor.socket import ControlSocket

_NEVER = float("inf")
_LIMIT_POLL = 0.25, 5.0
"""The least and the most time between two checks of a task's disk limit. Checks are more frequent near the limit."""
_FAST_WRITER = 2**30


class SpaceWatcher:
    """Measures a task's disk use in short steps, and decides whether the task must be killed for it."""

    def __init__(self, storage: dict[str, Any], control_socket: ControlSocket) -> None:
        self._storage, self._socket = storage, control_socket
        self._folders = [*storage["folders"], *storage["layers"]]
        self._history: usage.UsageHistory | None = usage.UsageHistory()
        self._history.add(found := usage.levels(self._folders), {})
        self._check: Iterator[None] | None = None
        self._limit_due = time.monotonic() + _LIMIT_POLL[0] if storage["limit"] else _NEVER
        self._levels_due = 0.0 if storage["disks"] else time.monotonic() + usage.poll_interval(found)
        self._verdict: str | None = None

    @property
    def verdict(self) -> str | None:
        """The reason to end the task for its disk use (`FILLED_DISK` or `OVER_DISK_LIMIT`), or None."""
        return self._verdict or (protocol.FILLED_DISK if self._socket.is_blamed_for_disk else None)

    @property
    def due(self) -> float:
        """The monotonic time at which `step` has something to do."""
        if self.verdict:
            return _NEVER
        return 0 if self._check else min(self._limit_due, _NEVER if self._socket.is_connected else self._levels_due)

    def step(self) -> None:
        """Do a short part of measuring the task's disk use, if a measurement is due."""
        if self._socket.is_connected:
            self._history = None  # The samples would be out of date by the time that this daemon disconnects.
        if time.monotonic() >= self.due:
            self._check = self._check or self._run_check()
            if next(self._check, True):
                self._check = None

    def check_limit(self) -> None:
        """Check the limit once more after the task has ended, so that even a very short task fails if it passed it."""
        if self._storage["limit"] and not self.verdict:
            self._apply_limit(usage.measure_now(self._storage, os.getpid()))

    def may_be_to_blame(self, *, has_failed: bool) -> bool:
        """Return whether the disk is so full that this task, which has just ended, may have run out of space."""
        found = usage.levels(self._folders).values()
        return any(level.is_critical if has_failed else level.is_full for level in found)

    def delete_files(self) -> None:
        """Empty the working directory and the container's layer. The daemon deletes what this cannot."""
        import shutil  # This module is large, and most supervisors never need it.

        for folder in (protocol.WORK, *self._storage["layers"]):
            with contextlib.suppress(OSError, RecursionError):
                for entry in list(os.scandir(folder)) if self._belongs_to_task(folder) else ():
                    if entry.is_dir(follow_symlinks=False):
                        shutil.rmtree(entry, ignore_errors=True)
                    else:
                        os.unlink(entry)

    def _belongs_to_task(self, folder: str) -> bool:
        """Return whether a folder is safe to empty. The task may have replaced its working directory with a link."""
        return not os.path.islink(folder) or os.readlink(folder) in self._storage["folders"]

    def _run_check(self) -> Iterator[None]:
        began, found = time.monotonic(), usage.levels(self._folders)
        self._levels_due = began + usage.poll_interval(found)
        history = self._history = None if self._socket.is_connected else self._history or usage.UsageHistory()
        if began >= self._limit_due or (history and history.is_due(found)):
            used = yield from usage.measure(self._storage, os.getpid())
            pause_needed = usage.pause_after(began)
            if history and history.add(usage.levels(self._folders), {protocol.PAYLOAD: used}, pause_needed):
                self._verdict = protocol.FILLED_DISK
            if self._storage["limit"]:
                self._apply_limit(used)
                pause = sorted((*_LIMIT_POLL, (self._storage["limit"] - used.own_bytes) / _FAST_WRITER))[1]
                self._limit_due = time.monotonic() + max(pause, pause_needed)

    def _apply_limit(self, used: usage.Usage) -> None:
        if used.own_bytes > self._storage["limit"]:
            self._verdict = protocol.OVER_DISK_LIMIT

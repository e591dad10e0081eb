"""Ensures that a task with a shared disk is dead by the time that its lease expires.

The daemon extends the deadline with each renewal of the lease. As the deadline nears, the supervisor stops the task. In
case the supervisor is frozen or stuck, a kernel timer kills it at the deadline, which also kills the payload.
"""

import ctypes
import signal
import struct
import time

from raftctl.runner.linux import libc

_ABSOLUTE = 1
_RECHECK = 0.1
"""The longest sleep between two checks of the deadline. A sleep does not count time that the machine is suspended."""
_NEAR_POLL = 0.01


class Fence:
    """The deadline of a task's lease, and the kernel timer that enforces it. `LaunchFence` describes the arguments."""

    def __init__(self, until: float, warning: float, last_moment: float) -> None:
        self._warning, self._last_moment = warning, last_moment
        self._library, self._timer = ctypes.CDLL("librt.so.1", use_errno=True), ctypes.c_void_p()
        event = struct.pack("Pii", 0, signal.SIGKILL, 0).ljust(64, b"\0")  # `struct sigevent`, with SIGEV_SIGNAL
        libc.check(self._library.timer_create(time.CLOCK_BOOTTIME, event, ctypes.byref(self._timer)))
        self._until, self._is_near = until, False
        if not self.is_near:
            self._arm(until)

    @property
    def is_near(self) -> bool:
        """Whether the lease's deadline is so near that the task must be stopped.

        Once true it stays true: a late renewal only gives the task longer to exit.
        """
        self._is_near = self._is_near or self._left() <= self._warning
        return self._is_near

    @property
    def is_due(self) -> bool:
        """Whether the task must be killed now."""
        return self._left() <= self._last_moment

    def timeout(self) -> float:
        """Return how long the supervisor may sleep before it checks the deadline again."""
        return _NEAR_POLL if self.is_near else max(0, min(_RECHECK, self._left() - self._warning))

    def extend(self, until: float) -> None:
        """Move the deadline to a later time, unless the fence has been cancelled."""
        if until > self._until > 0:
            self._until = until
            self._arm(until)

    def cancel(self) -> None:
        """Disarm the timer. Call this only when none of the task's processes is left."""
        self._until = 0
        self._arm(0)

    def _left(self) -> float:
        return self._until - time.clock_gettime(time.CLOCK_BOOTTIME)

    def _arm(self, moment: float) -> None:
        setting = struct.pack("llll", 0, 0, int(moment), int(moment % 1 * 1e9))
        libc.check(self._library.timer_settime(self._timer, _ABSOLUTE, setting, None))

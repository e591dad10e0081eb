"""The end of a task's lease on a shared disk. Unless the daemon puts it off, the task is gone by then.

A kernel timer kills the supervisor at that moment, and so its payload, in case the supervisor is frozen or stuck.
"""

import ctypes
import signal
import struct
import time

from raftctl.runner.linux import libc

_ABSOLUTE = 1
_RECHECK = 0.1
"""A sleep does not count the time that a machine is suspended."""
_HURRY = 0.01


class Fence:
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
        """The task is to be stopped. A renewal that comes now only gives it longer to."""
        self._is_near = self._is_near or self._left() <= self._warning
        return self._is_near

    @property
    def is_due(self) -> bool:
        return self._left() <= self._last_moment

    def timeout(self) -> float:
        return _HURRY if self.is_near else max(0, min(_RECHECK, self._left() - self._warning))

    def extend(self, until: float) -> None:
        if until > self._until > 0:
            self._until = until
            self._arm(until)

    def lift(self) -> None:
        """None of the task's processes is left."""
        self._until = 0
        self._arm(0)

    def _left(self) -> float:
        return self._until - time.clock_gettime(time.CLOCK_BOOTTIME)

    def _arm(self, moment: float) -> None:
        setting = struct.pack("llll", 0, 0, int(moment), int(moment % 1 * 1e9))
        libc.check(self._library.timer_settime(self._timer, _ABSOLUTE, setting, None))

"""Attaches the images of block disks to loop devices.

A loop device keeps its image open, and so locked, for exactly as long as the kernel can write to it. A free lock
therefore proves that the image is mounted nowhere: not lazily, and not in another mount namespace.
"""

import contextlib
import errno
import fcntl
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from raftctl.runner.linux import libc
from raftctl.runner.task_directory import try_lock

_CONFIGURE, _GET_FREE = 0x4C0A, 0x4C82
_AUTOCLEAR = 4
_STATUS = struct.Struct("52xI176x")
"""The layout of the kernel's `struct loop_info64`, of which only the flags are set."""
_DETACH_TIMEOUT = 5.0
"""How long to wait for a loop device to release its image. After that, a drain counts the disk as stuck.

A busy kernel, or udev's probing, can keep a device for seconds.
"""
_POLL = 0.01
_TRIES = 64


@contextlib.contextmanager
def exclusively(image: Path) -> Iterator[int]:
    """Open and lock an image, and yield its descriptor.

    This waits a while for the lock, because a loop device releases its image only a moment after its last unmount.
    """
    deadline = time.monotonic() + _DETACH_TIMEOUT
    with libc.closing(os.open(image, os.O_RDWR)) as descriptor:
        while not try_lock(descriptor):
            if time.monotonic() > deadline:
                raise OSError(errno.EBUSY, "its image is still mounted somewhere")
            time.sleep(_POLL)
        yield descriptor


@contextlib.contextmanager
def attached(image: Path) -> Iterator[str]:
    """Attach an image to a free loop device, and yield the device's path. It lasts for the block, or while mounted."""
    with exclusively(image) as backing, open("/dev/loop-control", "rb") as control:
        for _ in range(_TRIES):  # Another process may take the same device first.
            with open(f"/dev/loop{fcntl.ioctl(control, _GET_FREE)}", "r+b", buffering=0) as device:
                if _bind(device.fileno(), backing):
                    yield device.name
                    return
    raise OSError(errno.EBUSY, "no loop device is free")


def _bind(device: int, backing: int) -> bool:
    """Attach a file to a loop device, and return False if another process has taken the device.

    One call, which needs Linux 5.8, also sets the autoclear flag. So no crash leaves a device that is never freed.
    """
    try:
        fcntl.ioctl(device, _CONFIGURE, struct.pack("II", backing, 0) + _STATUS.pack(_AUTOCLEAR) + bytes(64))
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return False
    return True

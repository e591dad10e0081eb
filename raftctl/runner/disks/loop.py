"""Loop devices. One keeps its image open, and so locked, for exactly as long as the kernel can write to that.

So a free lock proves that the image is mounted nowhere: not lazily, and not in another mount namespace.
"""

import contextlib
import errno
import fcntl
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path

_CONFIGURE, _GET_FREE = 0x4C0A, 0x4C82
_AUTOCLEAR = 4
_STATUS = struct.Struct("52xI176x")
"""`struct loop_info64`, with only its flags."""
_DETACH_TIMEOUT = 5.0
"""A busy kernel, or udev's probing, can keep a device for seconds. Past this, a drain counts the disk as stuck."""
_POLL = 0.01
_TRIES = 64


@contextlib.contextmanager
def exclusively(image: Path) -> Iterator[int]:
    """The image, open and locked. A device lets go of it a moment after its last unmount."""
    descriptor, deadline = os.open(image, os.O_RDWR), time.monotonic() + _DETACH_TIMEOUT
    try:
        while not _lock(descriptor):
            if time.monotonic() > deadline:
                raise OSError(errno.EBUSY, "its image is still mounted somewhere")
            time.sleep(_POLL)
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def attached(image: Path) -> Iterator[str]:
    """A device that lasts for the block, or for as long as it is mounted."""
    with exclusively(image) as backing, open("/dev/loop-control", "rb") as control:
        for _ in range(_TRIES):  # Another process may take the same one first.
            with open(f"/dev/loop{fcntl.ioctl(control, _GET_FREE)}", "r+b", buffering=0) as device:
                if _bind(device.fileno(), backing):
                    yield device.name
                    return
    raise OSError(errno.EBUSY, "no loop device is free")


def _lock(descriptor: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _bind(device: int, backing: int) -> bool:
    """In one call, which takes Linux 5.8, so that no crash leaves a device that will not clear itself."""
    try:
        fcntl.ioctl(device, _CONFIGURE, struct.pack("II", backing, 0) + _STATUS.pack(_AUTOCLEAR) + bytes(64))
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return False
    return True

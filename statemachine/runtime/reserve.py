"""Reserves disk space for a file, so that it can still grow when something else has filled the file system."""

import ctypes

_FALLOC_FL_KEEP_SIZE = 1

_libc = ctypes.CDLL(None)
_fallocate = getattr(_libc, "fallocate64", _libc.fallocate)
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


def reserve(descriptor: int, offset: int, size: int) -> bool:
    """Allocate `size` bytes of a file from `offset` on, without changing the file's length or content.

    Later writes to that range cannot fail for lack of space. Truncating the file gives the space back. Returns False if
    the space is not there, or if the file system cannot reserve any.
    """
    return bool(_fallocate(descriptor, _FALLOC_FL_KEEP_SIZE, offset, size) == 0)

"""The system calls that `os` lacks, always or in a Python that was built against old headers, as conda's is.

It imports only the standard library, so that supervisors can use it.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_MFD_CLOEXEC = 1
_TMPFS_MAGIC = 0x01021994
_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> None:
    check(getattr(_libc, name)(*arguments))


def check(result: int) -> int:
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    """Close a file descriptor at the end of the block."""
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def pidfd_open(pid: int) -> int:
    return _syscall(_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(handle: int, number: int) -> None:
    _syscall(_PIDFD_SEND_SIGNAL, handle, number, 0, 0)


def memfd_create(name: bytes) -> int:
    return check(_libc.memfd_create(name, _MFD_CLOEXEC))


def is_tmpfs(path: str) -> bool:
    """The type is the first field of `struct statfs`."""
    fields = (ctypes.c_long * 32)()
    return bool(_libc.statfs(os.fsencode(path), fields) == 0 and fields[0] == _TMPFS_MAGIC)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_on_parents_death(number: int) -> None:
    """A change of user clears this, and a parent that has died already sends nothing."""
    _prctl(_PR_SET_PDEATHSIG, number)


def _syscall(*arguments: int) -> int:
    return check(_libc.syscall(*map(ctypes.c_long, arguments)))


def _prctl(option: int, value: int) -> None:
    """It is variadic, and reads four longs after the option."""
    call("prctl", option, *map(ctypes.c_ulong, (value, 0, 0, 0)))

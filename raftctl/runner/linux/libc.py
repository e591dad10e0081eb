"""Makes the system calls that `os` lacks, either always or in a Python built against old headers, such as conda's.

This module imports only the standard library, so that supervisors can use it.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 36, 38
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_MFD_CLOEXEC = 1
_TMPFS_MAGIC = 0x01021994
_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> None:
    """Call a function of the C library, and raise `OSError` if it fails."""
    check(getattr(_libc, name)(*arguments))


def check(result: int) -> int:
    """Return a C function's result, or raise `OSError` from `errno` if the result is negative."""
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


def read_file(path: str) -> bytes:
    """Return the contents of a small file, with a third of the system calls that `open` makes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = b""
        while more := os.read(descriptor, 2**16):
            data += more
        return data
    finally:
        os.close(descriptor)


def pidfd_open(pid: int) -> int:
    return _syscall(_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _syscall(_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def memfd_create(name: bytes) -> int:
    return check(_libc.memfd_create(name, _MFD_CLOEXEC))


def is_tmpfs(path: str) -> bool:
    """Return whether a path is on a tmpfs. The file system's type is the first field of `struct statfs`."""
    fields = (ctypes.c_long * 32)()
    return bool(_libc.statfs(os.fsencode(path), fields) == 0 and fields[0] == _TMPFS_MAGIC)


def adopt_orphans() -> None:
    """Make this process a subreaper, so that it becomes the parent of its orphaned descendants."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def forbid_new_privileges() -> None:
    """Make setuid bits and file capabilities have no effect, for this thread and for every process that it starts."""
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)


def signal_on_parents_death(number: int) -> None:
    """Have the kernel send this process a signal when its parent dies.

    A change of user clears the setting, and no signal is sent if the parent has died already.
    """
    _prctl(_PR_SET_PDEATHSIG, number)


def _syscall(*arguments: int) -> int:
    return check(_libc.syscall(*map(ctypes.c_long, arguments)))


def _prctl(option: int, value: int) -> None:
    """Call `prctl`, which is variadic and reads four longs after the option."""
    call("prctl", option, *map(ctypes.c_ulong, (value, 0, 0, 0)))

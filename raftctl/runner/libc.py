"""The system calls that `os` lacks. It imports only the standard library, so that supervisors can use it."""

import ctypes
import os

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> None:
    check(getattr(_libc, name)(*arguments))


def check(result: int) -> None:
    if result:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_on_parents_death(number: int) -> None:
    """A change of user clears this, and a parent that has died already sends nothing."""
    _prctl(_PR_SET_PDEATHSIG, number)


def _prctl(option: int, value: int) -> None:
    """It is variadic, and reads four longs after the option."""
    call("prctl", option, *map(ctypes.c_ulong, (value, 0, 0, 0)))

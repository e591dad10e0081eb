"""Mounts and unmounts file systems, and reads the mount table.

This module imports only the standard library, so that supervisors can use it.
"""

import ctypes
import os
import re

from raftctl.runner.linux import libc

NOSUID, NODEV, NOEXEC, BIND, RECURSIVE, SLAVE = 2, 4, 8, 2**12, 2**14, 2**19
_DETACH = 2


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    words = map(os.fsencode, (source, target, kind))
    libc.call("mount", *words, ctypes.c_ulong(flags), os.fsencode(options) or None)


def unmount(target: str, *, lazily: bool = False) -> None:
    libc.call("umount2", os.fsencode(target), _DETACH * lazily)


def table(mountinfo: str | os.PathLike[str] = "/proc/self/mountinfo") -> list[tuple[str, str, str, list[str]]]:
    """Return, for each mount, its root within its file system, its mount point, its type and its options."""
    with open(mountinfo, "rb") as file:
        rows = [line.rstrip(b"\n").split(b" ") for line in file]
    return [(_text(row[3]), _text(row[4]), _text(row[-3]), _text(row[-1]).split(",")) for row in rows]


def _text(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))

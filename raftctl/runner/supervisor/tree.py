"""The processes below this one. It adopts their orphans, so none can leave.

A signal goes through a pidfd that was opened before the process was found to be ours, and so never to a recycled ID.
"""

import contextlib
import errno
import os
from collections.abc import Callable

from raftctl.runner.linux import libc

_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
_MAX_DEPTH = 200
"""What is deeper is adopted as those above it are killed."""


def require_pidfds() -> None:
    """Without them `send` would reach nothing, and a task that was reported as ended could run on."""
    try:
        os.close(libc.pidfd_open(os.getpid()))
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM):
            raise
        raise OSError("its node needs Linux 5.3 or later, and a sandbox, if any, that allows pidfd_open") from None


def children(pid: int) -> list[int]:
    if not _LISTS_CHILDREN:
        return [int(name) for name in os.listdir("/proc") if name.isdigit() and parent_of(int(name)) == pid]
    found: list[int] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as file:
                found += map(int, file.read().split())
    return found


def send(root: int, number: int, wanted: Callable[[int], bool] = lambda _: True, parent: int = 0) -> int:
    """Signal a child of this process or of `parent`, and all below it that are `wanted`. Returns how many."""
    return _send(root, parent or os.getpid(), number, wanted, _MAX_DEPTH)


def _send(pid: int, parent: int, number: int, wanted: Callable[[int], bool], depth: int) -> int:
    count = 0
    with contextlib.suppress(OSError):
        handle = libc.pidfd_open(pid)
        try:
            if parent_of(pid) in (parent, os.getpid()):
                below = children(pid) if depth else []
                with contextlib.suppress(OSError):
                    if wanted(pid):
                        libc.pidfd_send_signal(handle, number)
                        count += 1
                count += sum(_send(child, pid, number, wanted, depth - 1) for child in below)
        finally:
            os.close(handle)
    return count


def parent_of(pid: int | str) -> int | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return None

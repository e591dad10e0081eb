"""Walks, signals and reaps trees of processes. It imports only the standard library, so that supervisors can use it.

`walk` is the one tree walker. By default it asks the kernel for the children of each process in turn, which costs
little however many processes the machine has. Given a `snapshot`, it also finds a process whose parent exits meanwhile.

A process ID can be reused as soon as its process is reaped. So an ID that a walk yields is only a candidate, and the
caller checks that the process is still its own before it sends a signal, as `signal_tree` does.
"""

import contextlib
import errno
import os
import resource
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from raftctl.runner.linux import libc

_KERNEL_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
_MAX_SIGNAL_DEPTH = 200
"""The most levels of a process tree that one call of `signal_tree` signals.

Deeper processes are reached by later calls, because a subreaper adopts them as their ancestors are killed.
"""


def require_pidfds() -> None:
    """Raise `OSError` if pidfds are not available. Without them, a task that was reported as ended could run on."""
    try:
        os.close(libc.pidfd_open(os.getpid()))
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM):
            raise
        raise OSError("its node needs Linux 5.3 or later, and a sandbox, if any, that allows pidfd_open") from None


def stat_fields(pid: int | str) -> dict[int, bytes]:
    """Return the fields of /proc/PID/stat that follow the command's name, by their numbers in proc(5)."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        return dict(enumerate(file.read().rpartition(b")")[2].split(), 3))


def parent_of(pid: int | str) -> int | None:
    """Return the ID of a process's parent, or None if the process is gone."""
    with contextlib.suppress(OSError, KeyError):
        return int(stat_fields(pid)[4])
    return None


def is_zombie(pid: int) -> bool:
    """Return whether all threads of a process have exited. /proc shows state Z as soon as the main thread has."""
    fields = stat_fields(pid)
    return fields[3] == b"Z" and int(fields[20]) <= 1


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def snapshot() -> Callable[[int], list[int]]:
    """Read the parent of every process on the machine, and return a function that lists children from that reading."""
    by_parent = defaultdict[int | None, list[int]](list)
    for pid in all_pids():
        by_parent[parent_of(pid)].append(pid)
    return by_parent.__getitem__


def children(pid: int) -> list[int]:
    """Return the IDs of a process's children, including zombies."""
    if not _KERNEL_LISTS_CHILDREN:
        return snapshot()(pid)
    found: list[int] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as file:
                found += map(int, file.read().split())
    return found


def walk(
    roots: Iterable[int], children_of: Callable[[int], list[int]] = children, max_depth: int = sys.maxsize
) -> Iterator[int]:
    """Yield each root and each of its descendants once, including zombies. A process comes before its children.

    A process is yielded after its children have been listed, so the caller can kill it without losing them.
    """
    seen, pending = set(), [(root, 0) for root in roots]
    while pending:
        pid, depth = pending.pop()
        if pid not in seen:
            seen.add(pid)
            if depth < max_depth:
                pending += ((child, depth + 1) for child in reversed(children_of(pid)))
            yield pid


def signal_tree(root: int, number: int, wanted: Callable[[int], bool] = lambda _: True, parent: int = 0) -> int:
    """Signal the `wanted` processes among `root` and its descendants, and return how many, including zombies.

    `root` must be a child of this process or of `parent`. Each signal goes through a pidfd that was opened before the
    process's parent was checked, so it never reaches another process that has reused the ID.
    """
    count, ours = 0, {os.getpid(), parent or os.getpid()}
    for pid in walk([root], max_depth=_MAX_SIGNAL_DEPTH):
        with contextlib.suppress(OSError), libc.closing(libc.pidfd_open(pid)) as pidfd:
            if parent_of(pid) in ours:
                ours.add(pid)
                if wanted(pid):
                    libc.pidfd_send_signal(pidfd, number)
                    count += 1
    return count


def has_children() -> bool:
    """Return whether this process has any child, including a zombie. That is quicker than listing them."""
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def reap(
    on_exit: Callable[[int, int], None], on_usage: Callable[[resource.struct_rusage], None] = lambda _: None
) -> bool:
    """Reap the children that have exited, and return whether any is left.

    `on_exit` gets each ID and exit code. `on_usage` gets what each child used, with the descendants that it reaped.
    """
    with contextlib.suppress(ChildProcessError):
        while (ended := os.wait4(-1, os.WNOHANG))[0]:
            on_usage(ended[2])
            on_exit(ended[0], shell_exit_code(os.waitstatus_to_exitcode(ended[1])))
        return True
    return False


def shell_exit_code(returncode: int) -> int:
    """Convert Python's return code to a shell's, in which death by a signal is 128 plus the signal's number."""
    return returncode if returncode >= 0 else 128 - returncode

"""Kills the processes that a task leaves behind when its supervisor is killed.

A process is signalled only if it provably belongs to the task: it is in the task's cgroup, or has the task's `LINEAGE`
variable, or descends from such a process.
"""

import contextlib
import os
import select
import signal
import time
from pathlib import Path

from raftctl.runner.linux import libc, processes
from raftctl.runner.supervisor import protocol
from raftctl.runner.task_directory import Launch

_TIMEOUT = 5.0
_AT_ONCE = 256
_EXEC_TIMEOUT, _EXEC_POLL = 1.0, 0.001


def kill(launch: Launch) -> int:
    """Kill the remaining processes of a task, block until they are gone, and return how many there were."""
    killed, deadline = 0, time.monotonic() + _TIMEOUT
    while launch.boot == protocol.boot_id() and time.monotonic() < deadline:
        with contextlib.ExitStack() as pidfds:
            if not (found := _find(launch, pidfds)):
                break
            for pidfd in found:
                with contextlib.suppress(OSError):
                    libc.pidfd_send_signal(pidfd, signal.SIGKILL)
            for pidfd in found:
                _has_exited(pidfd, max(0, deadline - time.monotonic()))
            killed += len(found)
    return killed


def _find(launch: Launch, pidfds: contextlib.ExitStack) -> list[int]:
    """Return pidfds of up to `_AT_ONCE` live processes of the task.

    Each process is checked again once its pidfd is open, so the pidfd can't refer to another that has reused the ID.
    """
    children_of = processes.snapshot()
    ours = set(processes.walk((pid for pid in processes.all_pids() if _is_marked(pid, launch)), children_of))
    found: list[int] = []
    for pid in ours:
        with contextlib.suppress(OSError):
            pidfd = libc.pidfd_open(pid)
            if (_is_marked(pid, launch) or processes.parent_of(pid) in ours) and not _has_exited(pidfd):
                pidfds.callback(os.close, pidfd)
                found.append(pidfd)
            else:
                os.close(pidfd)
        if len(found) == _AT_ONCE:
            break
    return found


def _has_exited(pidfd: int, timeout: float = 0) -> bool:
    """Return whether all threads of a process have exited, waiting for at most `timeout` seconds."""
    exits = select.poll()
    exits.register(pidfd, select.POLLIN)
    return bool(exits.poll(timeout * 1000))


def _is_marked(pid: int, launch: Launch) -> bool:
    with contextlib.suppress(OSError):
        if launch.cgroups and f"/{Path(launch.cgroups[0]).name}\n" in Path(f"/proc/{pid}/cgroup").read_text():
            return True
        if lineage := launch.env.get(protocol.LINEAGE):
            mark = f"{protocol.LINEAGE}={lineage}".encode()
            return mark in _environment(pid).split(b"\0")
    return False


def _environment(pid: int) -> bytes:
    """Return a process's environment. It reads as empty during an exec, so this waits for the exec to finish."""
    deadline = time.monotonic() + _EXEC_TIMEOUT
    while not (found := Path(f"/proc/{pid}/environ").read_bytes()):
        if _has_no_environment(pid) or time.monotonic() > deadline:
            break
        time.sleep(_EXEC_POLL)
    return found


def _has_no_environment(pid: int) -> bool:
    """Return whether a process's environment is really empty, and not just unreadable during an exec.

    A kernel thread or a zombie has no memory. An exec sets the end of the code only once the environment is in place.
    """
    fields = processes.stat_fields(pid)
    memory, end_of_code, start, end = (int(fields[number]) for number in (23, 27, 50, 51))
    return not memory or (end_of_code > 0 and start == end)

"""Ending what a task leaves when its supervisor is killed. Only what is provably the task's is signalled."""

import contextlib
import os
import select
import signal
import time
from pathlib import Path

import psutil

from raftctl.runner.linux import libc
from raftctl.runner.supervisor import protocol, tree
from raftctl.runner.task_directory import Launch

_TIMEOUT = 5.0
_AT_ONCE = 256
_EXEC_TIMEOUT, _EXEC_POLL = 1.0, 0.001


def kill(launch: Launch) -> int:
    """Returns how many processes there were. It blocks until they are gone."""
    killed, deadline = 0, time.monotonic() + _TIMEOUT
    while launch.boot == protocol.boot_id() and time.monotonic() < deadline:
        with contextlib.ExitStack() as handles:
            if not (found := _find(launch, handles)):
                break
            for handle in found:
                with contextlib.suppress(OSError):
                    libc.pidfd_send_signal(handle, signal.SIGKILL)
            for handle in found:
                _has_exited(handle, max(0, deadline - time.monotonic()))
            killed += len(found)
    return killed


def _find(launch: Launch, handles: contextlib.ExitStack) -> list[int]:
    """Each is looked at again once its handle is open, so the handle can't be to another with the same ID.

    `psutil.process_iter` would not do: it passes over a process whose ID an earlier call saw in other hands.
    """
    parents = {pid: tree.parent_of(pid) for pid in psutil.pids()}
    ours = {pid for pid in parents if _is_marked(pid, launch)}
    while below := {pid for pid, parent in parents.items() if parent in ours} - ours:
        ours |= below
    found: list[int] = []
    for pid in ours:
        with contextlib.suppress(OSError):
            handle = libc.pidfd_open(pid)
            if (_is_marked(pid, launch) or tree.parent_of(pid) in ours) and not _has_exited(handle):
                handles.callback(os.close, handle)
                found.append(handle)
            else:
                os.close(handle)
        if len(found) == _AT_ONCE:
            break
    return found


def _has_exited(handle: int, timeout: float = 0) -> bool:
    """With all of its threads. /proc calls a process a zombie as soon as its first has."""
    exits = select.poll()
    exits.register(handle, select.POLLIN)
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
    """It reads as empty during an exec, which is waited out."""
    deadline = time.monotonic() + _EXEC_TIMEOUT
    while not (found := Path(f"/proc/{pid}/environ").read_bytes()):
        if _has_no_environment(pid) or time.monotonic() > deadline:
            break
        time.sleep(_EXEC_POLL)
    return found


def _has_no_environment(pid: int) -> bool:
    """A kernel thread or a zombie has no memory. An exec notes where the code ends once the environment is in place."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    memory, end_of_code, start, end = (int(fields[number - 3]) for number in (23, 27, 50, 51))  # As in proc(5).
    return not memory or (end_of_code > 0 and start == end)

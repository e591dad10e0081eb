"""Ending what a task leaves when its supervisor is killed. Only what is provably the task's is signalled."""

import contextlib
import os
import select
import signal
import time
from pathlib import Path

import psutil

from raftctl.runner.supervisor import contract
from raftctl.runner.task_directory import Launch

_PATIENCE = 5.0
_AT_ONCE = 256


def kill(launch: Launch) -> int:
    """Returns how many processes there were. It blocks until they are gone."""
    killed, deadline = 0, time.monotonic() + _PATIENCE
    while launch.boot == contract.boot_id() and time.monotonic() < deadline:
        with contextlib.ExitStack() as handles:
            if not (found := _find(launch, handles)):
                break
            for handle in found:
                with contextlib.suppress(OSError):
                    signal.pidfd_send_signal(handle, signal.SIGKILL)
            for handle in found:
                exits = select.poll()
                exits.register(handle, select.POLLIN)
                exits.poll(max(0, deadline - time.monotonic()) * 1000)
            killed += len(found)
    return killed


def _find(launch: Launch, handles: contextlib.ExitStack) -> list[int]:
    """Each is looked at again once its handle is open, so the handle can't be to another with the same ID."""
    everyone = list(psutil.process_iter(["ppid"]))
    ours = {process for process in everyone if _is_marked(process, launch)}
    pids: set[int] = set()
    while len(pids) < len(ours):
        pids = {process.pid for process in ours}
        ours |= {process for process in everyone if process.info["ppid"] in pids}
    found = []
    for process in list(ours)[:_AT_ONCE]:
        with contextlib.suppress(OSError, psutil.Error):
            handles.callback(os.close, handle := os.pidfd_open(process.pid))
            is_same = _is_marked(process, launch) or process.ppid() in pids
            if is_same and process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(handle)
    return found


def _is_marked(process: psutil.Process, launch: Launch) -> bool:
    with contextlib.suppress(OSError):
        if launch.cgroups and f"/{Path(launch.cgroups[0]).name}\n" in Path(f"/proc/{process.pid}/cgroup").read_text():
            return True
        if lineage := launch.env.get(contract.LINEAGE):
            mark = f"{contract.LINEAGE}={lineage}".encode()
            return mark in Path(f"/proc/{process.pid}/environ").read_bytes().split(b"\0")
    return False

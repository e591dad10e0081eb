"""Runs a command of `raftctl task exec` inside a task, exactly as the supervisor starts the task's own processes.

For each command the supervisor forks a monitor, which starts the command and adopts its orphans. The monitor reads one
line of JSON from a socket whose other end the daemon holds, and then one byte for each signal. It answers with a
line when it has tried to start the command, and with the exit code once every process of the command is gone. When the
socket closes, the monitor kills those processes, so they outlive neither their client nor the daemon.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import time

from raftctl.runner.linux import libc, processes
from raftctl.runner.supervisor import protocol
from raftctl.runner.supervisor.child import Child
from raftctl.runner.supervisor.runc import RuncExec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_KILL_PAUSE = 0.005


def fork_monitor(launch: dict[str, Any], payload: int, descriptors: list[int]) -> int:
    """Fork a monitor for the daemon's socket and the command's three streams, and return its process ID."""
    supervisor = os.getpid()
    namespaces = [os.open(f"/proc/{payload}/ns/{kind}", os.O_RDONLY) for kind in ("pid", "mnt") if launch["container"]]
    try:
        if pid := os.fork():
            return pid
        try:
            libc.signal_on_parents_death(signal.SIGKILL)
            if os.getppid() == supervisor:
                _close_all_but([0, 1, 2, *descriptors, *namespaces])
                _monitor(launch, socket.socket(fileno=descriptors[0]), descriptors[1:], namespaces)
        finally:
            os._exit(0)
    finally:
        for descriptor in namespaces:
            os.close(descriptor)


def kill_tree(root: int) -> None:
    """Kill a child and its descendants, from the leaves up. In a container, an orphan would be out of reach."""
    processes.signal_tree(root, signal.SIGSTOP)
    tree = list(processes.walk([root]))
    for pid in reversed(tree):
        parent = processes.parent_of(pid)
        processes.signal_tree(pid, signal.SIGKILL, parent=parent if parent and parent in tree else 0)


def _close_all_but(kept: list[int]) -> None:
    """Close the supervisor's descriptors, among them the task's lock and the pipes that kill its payload."""
    signal.set_wakeup_fd(-1)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))).difference(kept):
        with contextlib.suppress(OSError):
            os.close(descriptor)


def _monitor(launch: dict[str, Any], daemon: socket.socket, streams: list[int], namespaces: list[int]) -> None:
    os.setsid()
    libc.adopt_orphans()
    daemon.setblocking(True)
    with daemon.makefile("rb") as lines:  # The daemon sends nothing more until it has the answer.
        request = json.loads(lines.readline())
    term = request["term"]
    if term:
        launch["env"]["TERM"] = term
    runc = RuncExec(launch, namespaces, term) if namespaces else None
    command = Child(launch, protocol.PAYLOAD, request["command"], dict(enumerate(streams)), runc)
    exits, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)

    def note_exit(pid: int, exit_code: int) -> None:
        if pid == command.pid and command.exit_code is None:
            command.exit_code = exit_code

    try:
        error = command.start()
        for stream in streams:
            os.close(stream)
        daemon.sendall(json.dumps({"error": error}).encode() + b"\n")
        while processes.reap(note_exit) and command.exit_code is None:
            if daemon.fileno() not in select.select([daemon.fileno(), exits], [], [])[0]:
                os.read(exits, 4096)
            elif (number := daemon.recv(1)) and number[0] != signal.SIGKILL:
                with contextlib.suppress(OSError):
                    os.killpg(command.pid, number[0])
            else:
                break
    finally:
        while processes.reap(note_exit):
            for child in processes.children(os.getpid()):
                kill_tree(child)
            time.sleep(_KILL_PAUSE)
    daemon.sendall(f"{command.exit_code}\n".encode())

"""The tasks of a node whose daemon is not running, and perhaps never will again."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path

from raftctl.runner import supervisor
from raftctl.runner.task_directory import TaskDirectory
from statemachine.protocol.documents import HealthCheck
from transports import unix

_PATIENCE = 30.0


def tasks_check(running: int) -> HealthCheck:
    return HealthCheck("tasks", True, f"{running} running")


def count(root: Path) -> int:
    with _dialling(root) as supervisors:
        return len(supervisors)


def stop_all(root: Path) -> int:
    """Tell every live supervisor to stop its task, wait until they have, and return how many there were."""
    with _dialling(root) as supervisors:
        for connection in supervisors:
            with contextlib.suppress(ConnectionError):
                connection.sendall(supervisor.STOP)
        for connection in supervisors:
            connection.settimeout(_PATIENCE)
            with contextlib.suppress(ConnectionError):
                while connection.recv(4096):
                    pass
        return len(supervisors)


@contextlib.contextmanager
def _dialling(root: Path) -> Iterator[list[socket.socket]]:
    with contextlib.ExitStack() as connections:
        found = []
        for directory in map(TaskDirectory, root.glob("*/")):
            with directory.lock() as lock, contextlib.suppress(ConnectionError):
                if lock is None:
                    found.append(connections.enter_context(unix.connect(directory.socket)))
        yield found

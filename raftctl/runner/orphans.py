"""Stopping the tasks of a node whose daemon is not running, and perhaps never will again."""

import contextlib
from pathlib import Path

from raftctl.runner import supervisor
from raftctl.runner.task_directory import TaskDirectory
from transports import unix

_PATIENCE = 30.0


def stop_all(root: Path) -> int:
    """Tell every live supervisor to stop its task, wait until they have, and return how many there were."""
    with contextlib.ExitStack() as connections:
        told = []
        for directory in map(TaskDirectory, root.glob("*/")):
            with directory.lock() as lock, contextlib.suppress(ConnectionError):
                if lock is None:
                    told.append(connections.enter_context(unix.connect(directory.socket)))
                    told[-1].sendall(supervisor.STOP)
        for connection in told:
            connection.settimeout(_PATIENCE)
            with contextlib.suppress(ConnectionError):
                while connection.recv(4096):
                    pass
        return len(told)

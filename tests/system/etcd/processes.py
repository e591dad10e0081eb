"""Finds a manager's front end among its child processes."""

import contextlib

import psutil


def front_end_of(node):
    """The process ID of the front end that a daemon has started, or None."""
    for child in psutil.Process(node.pid).children():
        with contextlib.suppress(psutil.Error):
            if "raftctl.api.etcd" in child.cmdline():
                return child.pid
    return None

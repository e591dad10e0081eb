"""Waiting for things, and keeping track of the processes that a test starts."""

import contextlib
import ctypes
import time

import psutil

TIMEOUT = 60.0
_PR_SET_CHILD_SUBREAPER = 36


def eventually(condition, timeout=TIMEOUT, pause=0.05):
    """The first true value of `condition()`. Fails if there is none by the deadline."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"after {timeout:g}s, {condition!r} still gives {value!r}"
        time.sleep(pause)
    return value


def is_alive(pid):
    """A zombie has closed its files, and so is dead, only once its other threads have gone."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def descendants(pid, name):
    """Those that run the program `name`. Any that ends while it is looked at is passed over."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name() == name:
                found.append(process)
    return found


class Family:
    """The descendants of this process that have a given HOME, which daemons hand down to supervisors and payloads.

    This process adopts its orphans, so a process stays a descendant however it detaches itself.
    """

    def __init__(self, home):
        self.home = str(home)
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def members(self):
        found = set()
        for process in psutil.Process().children(recursive=True):  # A parent is listed before its children.
            with contextlib.suppress(psutil.Error):
                if process.ppid() in {each.pid for each in found} or process.environ().get("HOME") == self.home:
                    found.add(process)
        return found

    def end(self):
        """Kill them all, and any that they start meanwhile."""
        while members := self.members():
            for process in members:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            for process in members:
                eventually(lambda pid=process.pid: not is_alive(pid), pause=0.005)
            psutil.wait_procs(members, timeout=0)

"""Decides which of a task's processes get its stop signal, and sends signals to them.

A server with workers, such as gunicorn, Celery or PostgreSQL, shuts them down in order if it alone is signalled. A
shell does not pass a signal on, so its children must be signalled with it. Unless the job sets `stop.scope`, the choice
is made when the task is stopped, from the program that its main process is running then. That covers `#!` lines,
wrappers such as `env`, and scripts that end in `exec`, none of which the job's command shows.

A *leader* is a child of the supervisor that it started and has not reaped, so its ID cannot have been reused. A leader
is a main process itself, or else it is runc, whose child is the main process of a container.
"""

import contextlib
import os
import signal

from raftctl.runner.linux import processes

_SHELLS = {"sh", "ash", "bash", "csh", "dash", "fish", "ksh", "mksh", "rbash", "tcsh", "yash", "zsh"}
_FIRST_REAL_TIME, _LAST_REAL_TIME = 34, 64
_FORWARDED_BY_RUNC = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
"""The stop signals that are sent through runc, which passes them on even to a container that is still starting.

runc keeps several others to itself or dies of them, so any other is sent straight to the container's main process.
"""
_HARMLESS = {signal.SIGWINCH, signal.SIGCHLD, signal.SIGURG, signal.SIGCONT}


def signal_number(name: str) -> int | None:
    """Return the number of a signal that is written as Docker accepts it, such as 15, term or SIGRTMIN+3, or None."""
    numbers: dict[str, int] = {each.removeprefix("SIG"): number for each, number in signal.Signals.__members__.items()}
    numbers |= {"RTMIN": _FIRST_REAL_TIME, "RTMAX": _LAST_REAL_TIME}
    for step in range(1, _LAST_REAL_TIME - _FIRST_REAL_TIME + 1):
        numbers |= {f"RTMIN+{step}": _FIRST_REAL_TIME + step, f"RTMAX-{step}": _LAST_REAL_TIME - step}
    numbers |= {str(number): number for number in numbers.values()}
    return numbers.get(name.upper().removeprefix("SIG"))


def is_shell(pid: int) -> bool:
    """Return whether a process is running a shell, which may have a version in its name or be a part of BusyBox."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        names = (os.path.basename(word) for word in os.fsdecode(file.read(4096)).split("\0"))
        return next((name for name in names if name != "busybox"), "").strip("-.0123456789") in _SHELLS
    return False


class ProcessSignals:
    """Signals the processes of a task that runs on the host."""

    def main_is_shell(self, leader: int) -> bool:
        return is_shell(leader)

    def to_main(self, leader: int, number: int) -> None:
        """Signal only a main process, and wake any stopped process that it may have to wait for."""
        with contextlib.suppress(OSError):
            os.kill(leader, number)
        processes.signal_tree(leader, signal.SIGCONT)

    def to_all(self, roots: list[int], leaders: list[int], number: int) -> int:
        """Signal these children and their descendants, and return how many were signalled one by one.

        A leader's process group is signalled as a whole. The group is paused until the processes outside it have been
        found: if it died first, its orphans would be reparented during the walk, and be missed.
        """
        _signal_groups(leaders, signal.SIGSTOP)
        count = sum(processes.signal_tree(root, number, lambda pid: os.getpgid(pid) not in leaders) for root in roots)
        _signal_groups(leaders, number)
        return count

    def stop_all(self, roots: list[int], leaders: list[int], number: int) -> int:
        """Send the stop signal as `to_all` does, and wake any stopped process so that it can act on that."""
        count = self.to_all(roots, leaders, number)
        self.to_all(roots, leaders, signal.SIGCONT)
        return count

    def poll(self) -> bool:
        """Do any work that a stop has left, and return whether this must be called again shortly."""
        return False


class ContainerSignals(ProcessSignals):
    """Signals the processes of containers. runc forwards a signal to the main one, and all die when runc is killed.

    A container's main process is PID 1, so a signal that it has no handler for does nothing to it. A shell would then
    go on to its next command as soon as the signal had ended the current one, as if that had finished its work. So such
    a shell is paused instead, and killed once the container's other processes have ended.
    """

    def __init__(self) -> None:
        self._paused: dict[int, int] = {}
        """The leader of each paused shell, by the shell's process ID."""

    def main_is_shell(self, leader: int) -> bool:
        return any(map(is_shell, processes.children(leader)))

    def to_main(self, leader: int, number: int) -> None:
        mains = processes.children(leader)
        if through_runc := number in _FORWARDED_BY_RUNC or not mains:
            _signal_groups([leader], number)
        for main in mains:
            if not through_runc:
                _signal_only(main, leader, number)
            processes.signal_tree(main, signal.SIGCONT, parent=leader)
        _signal_groups([leader], signal.SIGCONT)

    def to_all(self, roots: list[int], leaders: list[int], number: int) -> int:
        _signal_groups(leaders, number)
        return 0

    def stop_all(self, roots: list[int], leaders: list[int], number: int) -> int:
        for leader in leaders:
            mains = processes.children(leader)
            shell = next((main for main in mains if is_shell(main) and _would_die_of(main, number)), None)
            if shell:
                self._paused[shell] = leader
                _signal_only(shell, leader, signal.SIGSTOP)
            else:
                self.to_main(leader, number)
            for main in mains:
                for each in (number, signal.SIGCONT):
                    processes.signal_tree(main, each, main.__ne__, parent=leader)
        return 0

    def poll(self) -> bool:
        for shell, leader in list(self._paused.items()):
            if not any(map(_is_running, processes.children(shell))):
                _signal_only(shell, leader, signal.SIGKILL)
                del self._paused[shell]
        return bool(self._paused)


def _would_die_of(pid: int, number: int) -> bool:
    """Return whether a signal would end a process at once, if that were not a container's PID 1."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as file:  # `stat` omits real-time signals.
        masks = [int(line.split()[1], 16) for line in file if line.startswith((b"SigIgn:", b"SigCgt:"))]
        return number not in _HARMLESS and not any(mask >> (number - 1) & 1 for mask in masks)
    return False


def _is_running(pid: int) -> bool:
    with contextlib.suppress(OSError, KeyError):
        return not processes.is_zombie(pid)
    return False


def _signal_only(pid: int, parent: int, number: int) -> None:
    processes.signal_tree(pid, number, pid.__eq__, parent=parent)


def _signal_groups(leaders: list[int], number: int) -> None:
    for leader in leaders:
        with contextlib.suppress(OSError):
            os.killpg(leader, number)

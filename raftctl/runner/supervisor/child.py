"""Starts a payload or a sidecar in a session of its own, in the task's cgroups and as the task's user."""

from __future__ import annotations

import fcntl
import os
import signal
import warnings  # noqa: F401 - `os.execvpe` needs it, and would import it anew for each task

from raftctl.runner.linux import libc, processes
from raftctl.runner.supervisor import oom, protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from raftctl.runner.supervisor.runc import RuncRuntime


class Child:
    """A process that the supervisor starts: the payload, a sidecar, or a command of `task exec`."""

    def __init__(
        self,
        launch: dict[str, Any],
        name: str,
        command: list[str],
        streams: dict[int, int],
        runc: RuncRuntime | None,
    ) -> None:
        """`streams` gives the descriptors that become the process's standard streams, by their numbers there."""
        self._name, self._runc = name, runc
        self._launch, self._command, self._streams = launch, command, streams
        self._kill_pipe: tuple[int, ...] = ()
        self.pid = 0
        self.exit_code: int | None = None
        """The process's exit code, or None until it has been reaped."""

    def start(self) -> str | None:
        """Start the command, and return the reason if it could not be run.

        On a restart, this first kills whatever the earlier process left in its process group.
        """
        for end in self._kill_pipe:
            os.close(end)
        errors_in, errors_out = os.pipe()
        parent, self._kill_pipe = os.getpid(), os.pipe()
        self.pid, self.exit_code = self._runc.fork() if self._runc else os.fork(), None
        if self.pid == 0:
            self._exec(parent, errors_out)
        os.close(errors_out)
        with open(errors_in, "rb") as pipe:
            return pipe.read().decode(errors="replace") or None

    def _exec(self, parent: int, errors_out: int) -> None:
        """Set up the forked child and execute the command. On failure, write the reason to `errors_out` and exit."""
        step, exit_code, is_ready = "apply the limits of", 126, False
        try:
            signal.set_wakeup_fd(-1)
            os.setsid()
            self._kill_group_with_supervisor()
            for cgroup in self._launch["cgroups"]:
                with open(f"{cgroup}/cgroup.procs", "w") as file:
                    file.write(str(os.getpid()))
            if not self._runc:  # runc does this for the container, and keeps its own score.
                oom.raise_score()
            step = "run"
            for descriptor, source in self._streams.items():
                os.dup2(source, descriptor)
            if 0 in self._streams and os.isatty(0):
                import termios  # Only a command of `task exec` has a terminal.

                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            os.chdir(protocol.WORK)
            if user := self._launch["user"]:
                _switch_user(user["uid"], user["gid"], user["groups"], list(self._streams))
                if user.get("no_new_privileges"):
                    libc.forbid_new_privileges()
            libc.signal_on_parents_death(signal.SIGKILL)  # A change of user clears this, so it comes after that.
            if (processes.parent_of("self") if self._runc else os.getppid()) != parent:
                return
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            if self._runc:
                step = "start a container for"
                self._runc.exec_container(self._name, self._command)
            is_ready = True
            os.execvpe(self._command[0], self._command, self._launch["env"])
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            if is_ready and isinstance(error, FileNotFoundError | PermissionError):
                if self._is_missing(error):
                    exit_code, cause = 127, "command not found"
                elif isinstance(error, FileNotFoundError):
                    cause = "its interpreter was not found. Check its #! line, also for a Windows line ending"
            os.write(errors_out, f"cannot {step} {self._command[0][:100]}: {cause}".encode(errors="replace"))
        finally:
            os._exit(exit_code)

    def _is_missing(self, error: OSError) -> bool:
        """Return whether the command's file does not exist.

        The error of `exec` alone is misleading: it may be about a script's interpreter, or a private folder on `PATH`.
        """
        name = self._command[0]
        if "/" in name:
            return isinstance(error, FileNotFoundError) and not os.path.exists(name)
        return not any(os.path.isfile(os.path.join(folder, name)) for folder in os.get_exec_path(self._launch["env"]))

    def _kill_group_with_supervisor(self) -> None:
        """Have the kernel kill this process's group when the supervisor exits, however it exits.

        Only the supervisor keeps the pipe open. Whichever end its exit closes first, the owner of the other end, which
        is this group, is sent SIGKILL.
        """
        for end in self._kill_pipe:
            fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


def _switch_user(uid: int, gid: int, groups: list[int], streams: list[int]) -> None:
    for descriptor in streams:  # Otherwise the task could not open /dev/stdout.
        os.fchown(descriptor, uid, gid)
    os.setgroups(groups)
    os.setgid(gid)
    os.setuid(uid)

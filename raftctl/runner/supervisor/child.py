"""A payload or a sidecar: started in a session of its own, within the task's limits and as its user."""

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

    from raftctl.runner.supervisor.capture import Capture
    from raftctl.runner.supervisor.runc import RuncRuntime


class Child:
    def __init__(
        self,
        launch: dict[str, Any],
        name: str,
        command: list[str],
        stdout: Capture,
        stderr: Capture,
        runc: RuncRuntime | None,
    ) -> None:
        self._name, self._runc = name, runc
        self._launch, self._command, self._inlets = launch, command, (stdout.inlet, stderr.inlet)
        self._lifeline: tuple[int, ...] = ()
        self.pid = 0
        self.exit_code: int | None = None
        """Set once it has been reaped."""

    def start(self) -> str | None:
        """Returns why the command could not be run, if it could not. What an earlier start left in its group dies."""
        for end in self._lifeline:
            os.close(end)
        complaints, complain = os.pipe()
        parent, self._lifeline = os.getpid(), os.pipe()
        self.pid, self.exit_code = self._runc.fork() if self._runc else os.fork(), None
        if self.pid == 0:
            self._become(parent, complain)
        os.close(complain)
        with open(complaints, "rb") as pipe:
            return pipe.read().decode(errors="replace") or None

    def _become(self, parent: int, complain: int) -> None:
        step, exit_code, is_ready = "apply the limits of", 126, False
        try:
            signal.set_wakeup_fd(-1)
            os.setsid()
            self._tie_group()
            for cgroup in self._launch["cgroups"]:
                with open(f"{cgroup}/cgroup.procs", "w") as file:
                    file.write(str(os.getpid()))
            if not self._runc:  # runc does this for the container, and keeps its own score.
                oom.raise_score()
            step = "run"
            for descriptor, inlet in enumerate(self._inlets, 1):
                os.dup2(inlet, descriptor)
            os.chdir(protocol.WORK)
            if user := self._launch["user"]:
                _become_user(user["uid"], user["gid"], user["groups"])
            libc.signal_on_parents_death(signal.SIGKILL)  # Only now: a change of user clears it.
            if (processes.parent_of("self") if self._runc else os.getppid()) != parent:
                return
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            if self._runc:
                step = "start a container for"
                self._runc.become(self._name, self._command)
            is_ready = True
            os.execvpe(self._command[0], self._command, self._launch["env"])
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            if is_ready and isinstance(error, FileNotFoundError | PermissionError):
                if self._is_missing(error):
                    exit_code, cause = 127, "command not found"
                elif isinstance(error, FileNotFoundError):
                    cause = "its interpreter was not found. Check its #! line, also for a Windows line ending"
            os.write(complain, f"cannot {step} {self._command[0][:100]}: {cause}".encode(errors="replace"))
        finally:
            os._exit(exit_code)

    def _is_missing(self, error: OSError) -> bool:
        """The error alone misleads: it may be about a script's interpreter, or a private folder on the `PATH`."""
        name = self._command[0]
        if "/" in name:
            return isinstance(error, FileNotFoundError) and not os.path.exists(name)
        return not any(os.path.isfile(os.path.join(folder, name)) for folder in os.get_exec_path(self._launch["env"]))

    def _tie_group(self) -> None:
        """Have the kernel kill this process's group, however the supervisor ends.

        Only the supervisor keeps the pipe. Whichever end its exit closes first, the other end's owner is signalled.
        """
        for end in self._lifeline:
            fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


def _become_user(uid: int, gid: int, groups: list[int]) -> None:
    for descriptor in (1, 2):  # Or it could not open /dev/stdout.
        os.fchown(descriptor, uid, gid)
    os.setgroups(groups)
    os.setgid(gid)
    os.setuid(uid)

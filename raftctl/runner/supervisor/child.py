"""Starts a payload or a sidecar in a session of its own, in the task's cgroups and as the task's user."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import subprocess

from raftctl.runner.linux import libc, processes
from raftctl.runner.supervisor import oom, protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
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
        self.close()
        self._kill_pipe = os.pipe()
        launch = self._launch
        has_tight_cgroups = launch["cgroups"] and not launch.get("may_enter_cgroups")
        needs_fork = self._runc or launch["user"] or launch["fence"] or has_tight_cgroups or 0 in self._streams
        return self._fork() if needs_fork else self._spawn()

    def close(self) -> None:
        """Kill whatever the process has left in its process group."""
        ends, self._kill_pipe = self._kill_pipe, ()
        for end in ends:
            os.close(end)

    def _spawn(self) -> str | None:
        """Start the command without copying this process, which takes a quarter of the time of `_fork`.

        No code of ours runs in the child. So it inherits its OOM score and its cgroups, which this process takes on for
        that moment, and its group is tied to the supervisor only once it has started.
        """
        program = self._find_program()
        with _inside(self._launch["cgroups"]), oom.raised_score():
            try:
                process = subprocess.Popen(
                    self._command,
                    executable=program,
                    stdout=self._streams[1],
                    stderr=self._streams[2],
                    cwd=protocol.WORK,
                    env=self._launch["env"],
                    start_new_session=True,
                    close_fds=False,
                )
            except (OSError, ValueError) as error:
                if (path := getattr(error, "filename", "")) is None:  # No process could be created.
                    raise
                self.exit_code, reason = self._explain(error, "run", protocol.WORK, is_from_exec=path == program)
                return reason
            self._kill_group_with_supervisor(process.pid)
            process.returncode = 0  # The supervisor reaps its children itself, so `subprocess` must never try.
            self.pid, self.exit_code = process.pid, None
        return None

    def _find_program(self) -> str:
        """Return the path of the command's program if that is plain to see, as trying each folder's is much slower."""
        name = self._command[0]
        for folder in () if "/" in name or "\0" in name else self._launch["env"].get("PATH", "").split(":"):
            if not folder.startswith("/"):
                break
            if os.access(path := f"{folder}/{name}", os.X_OK) and os.path.isfile(path):
                return path
        return name

    def _fork(self) -> str | None:
        """Start the command in a copy of this process, which first changes its own user, cgroups or namespaces."""
        errors_in, errors_out = os.pipe()
        parent = os.getpid()
        with open(errors_in, "rb") as pipe:
            with libc.closing(errors_out):
                self.pid, self.exit_code = self._runc.fork() if self._runc else os.fork(), None
                if self.pid == 0:
                    self._exec(parent, errors_out)
            return pipe.read().decode(errors="replace") or None

    def _exec(self, parent: int, errors_out: int) -> None:
        """Set up the forked child and execute the command. On failure, write the reason to `errors_out` and exit."""
        step, exit_code, is_ready = "apply the limits of", 126, False
        try:
            signal.set_wakeup_fd(-1)
            os.setsid()
            self._kill_group_with_supervisor(os.getpid())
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
            exit_code, reason = self._explain(error, step, ".", is_from_exec=is_ready)
            os.write(errors_out, reason.encode())
        finally:
            os._exit(exit_code)

    def _explain(self, error: OSError | ValueError, step: str, work: str, *, is_from_exec: bool) -> tuple[int, str]:
        """Return the exit code and the reason for a command that could not be started in the directory `work`."""
        exit_code, cause = 126, getattr(error, "strerror", error)
        if is_from_exec and isinstance(error, FileNotFoundError | PermissionError):
            if self._is_missing(error, work):
                exit_code, cause = 127, "command not found"
            elif isinstance(error, FileNotFoundError):
                cause = "its interpreter was not found. Check its #! line, also for a Windows line ending"
        return exit_code, f"cannot {step} {self._command[0][:100]}: {cause}".encode(errors="replace").decode()

    def _is_missing(self, error: OSError, work: str) -> bool:
        """Return whether the command's file does not exist.

        The error of `exec` alone is misleading: it may be about a script's interpreter, or a private folder on `PATH`.
        """
        name, folders = self._command[0], os.get_exec_path(self._launch["env"])
        if "/" in name:
            return isinstance(error, FileNotFoundError) and not os.path.exists(os.path.join(work, name))
        return not any(os.path.isfile(os.path.join(work, folder, name)) for folder in folders)

    def _kill_group_with_supervisor(self, leader: int) -> None:
        """Have the kernel kill a child's process group when the supervisor exits, however it exits.

        Only the supervisor keeps the pipe open. Whichever end its exit closes first, the owner of the other end, which
        is that group, is sent SIGKILL.
        """
        for end in self._kill_pipe:
            fcntl.fcntl(end, fcntl.F_SETOWN, -leader)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


@contextlib.contextmanager
def _inside(cgroups: list[str]) -> Iterator[None]:
    """Move this process into cgroups of version 1 for the block, and then back into their parents."""
    try:
        for cgroup in cgroups:
            _enter(cgroup)
        yield
    finally:
        for cgroup in cgroups:
            _enter(os.path.dirname(cgroup))


def _enter(cgroup: str) -> None:
    with libc.closing(os.open(f"{cgroup}/tasks", os.O_WRONLY)) as file:
        os.write(file, b"0")


def _switch_user(uid: int, gid: int, groups: list[int], streams: list[int]) -> None:
    for descriptor in streams:  # Otherwise the task could not open /dev/stdout.
        os.fchown(descriptor, uid, gid)
    os.setgroups(groups)
    os.setgid(gid)
    os.setuid(uid)

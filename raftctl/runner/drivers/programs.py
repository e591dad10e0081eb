"""Finds and runs the external programs that some drivers need."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping

from raftctl.runner.linux import libc
from statemachine.kernel.errors import Conflict

_SYSTEM = "/usr/local/sbin", "/usr/sbin", "/sbin"
_PLUGINS = "/opt/cni/bin", "/usr/libexec/cni", "/usr/lib/cni"


class ProgramFailed(Conflict):
    """An external program could not be run, or failed. The message is the program's own error output, if it had any."""

    stdout = b""
    whole_message = ""
    """The error output before it was cut to the length of a message."""


class Programs:
    """Looks for programs in the release directory, if one is given, and then on `PATH` and in the system's folders."""

    def __init__(self, release_dir: str | None = None) -> None:
        own = [os.path.join(release_dir, inner) for inner in ("", "bin", "cni")] if release_dir else []
        self.path = os.pathsep.join([*own, *os.get_exec_path(), *_SYSTEM])
        self._plugin_folders = [*reversed(own), *filter(None, os.environ.get("CNI_PATH", "").split(":")), *_PLUGINS]

    def find(self, name: str) -> str | None:
        return shutil.which(name, path=self.path)

    def plugins(self, *names: str) -> str | None:
        """Return the first folder that has all of these CNI plugins.

        `PATH` is not searched: its `bridge` is iproute2's.
        """
        return next((each for each in self._plugin_folders if all(shutil.which(n, path=each) for n in names)), None)

    async def run(
        self,
        *command: str,
        feed: bytes | int = b"",
        env: Mapping[str, str] | None = None,
        timeout: float = 60,
        quiet: bool = False,
    ) -> bytes:
        """Run a program and return its stdout, or nothing if `quiet`. Raises `ProgramFailed`.

        `feed` is the program's input, as bytes or as a file descriptor.
        """
        name = os.path.basename(command[0])
        try:
            with _as_descriptor(feed) as stdin:
                process = await asyncio.create_subprocess_exec(
                    *command,
                    stdin=stdin,
                    stdout=subprocess.DEVNULL if quiet else subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    env={"PATH": self.path, **(env or {})},
                    start_new_session=True,
                )
        except OSError as error:
            raise ProgramFailed(f"cannot run {name}: {error.strerror}") from None
        try:
            async with asyncio.timeout(timeout):
                output, errors = await process.communicate()
        except TimeoutError:
            raise ProgramFailed(f"{name} did not end within {timeout:g}s") from None
        finally:
            if process.returncode is None:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
        if process.returncode:
            lines = errors.strip().splitlines() if name == "ctr" else [errors or output or b""]
            message = " ".join(b"".join(lines[-1:]).decode(errors="replace").split())
            failure = ProgramFailed(
                message.removeprefix(f"{name}: ")[:400] or f"{name} ended with exit code {process.returncode}"
            )
            failure.stdout, failure.whole_message = output or b"", message
            raise failure
        return output or b""


@contextlib.contextmanager
def _as_descriptor(feed: bytes | int) -> Iterator[int]:
    """Yield a descriptor from which `feed` can be read.

    It is a file in memory and not a pipe, because uvloop raises `RuntimeError` on a write to a program that has ended.
    """
    if isinstance(feed, int):
        yield feed
        return
    with open(libc.memfd_create(b"input"), "w+b") as file:
        file.write(feed)
        file.seek(0)
        yield file.fileno()

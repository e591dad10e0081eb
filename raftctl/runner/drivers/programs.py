"""Finding and running the other programs that some drivers need."""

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
    """A program could not be run, or ended badly. The message is its own last words."""

    stdout = b""


class Programs:
    def __init__(self, release_dir: str | None = None) -> None:
        own = [os.path.join(release_dir, inner) for inner in ("", "bin", "cni")] if release_dir else []
        self.path = os.pathsep.join([*own, *os.get_exec_path(), *_SYSTEM])
        self._plugin_folders = [*reversed(own), *filter(None, os.environ.get("CNI_PATH", "").split(":")), *_PLUGINS]

    def find(self, name: str) -> str | None:
        return shutil.which(name, path=self.path)

    def plugins(self, *names: str) -> str | None:
        """The first folder that has all of these CNI plugins. They are not on the PATH: `bridge` is another there."""
        return next((each for each in self._plugin_folders if all(shutil.which(n, path=each) for n in names)), None)

    async def run(
        self,
        *command: str,
        feed: bytes | int = b"",
        env: Mapping[str, str] | None = None,
        timeout: float = 60,
        quiet: bool = False,
    ) -> bytes:
        """Its stdout, unless `quiet`. `feed` is its input, or a descriptor for that."""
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
                output, complaints = await process.communicate()
        except TimeoutError:
            raise ProgramFailed(f"{name} did not end within {timeout:g}s") from None
        finally:
            if process.returncode is None:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
        if process.returncode:
            lines = complaints.strip().splitlines() if name == "ctr" else [complaints or output or b""]
            words = " ".join(b"".join(lines[-1:]).decode(errors="replace").split())
            failure = ProgramFailed(
                words.removeprefix(f"{name}: ")[:400] or f"{name} ended with exit code {process.returncode}"
            )
            failure.stdout = output or b""
            raise failure
        return output or b""


@contextlib.contextmanager
def _as_descriptor(feed: bytes | int) -> Iterator[int]:
    """A file in memory, as uvloop raises RuntimeError on a write to the pipe of a program that has ended."""
    if isinstance(feed, int):
        yield feed
        return
    with open(libc.memfd_create(b"input"), "w+b") as file:
        file.write(feed)
        file.seek(0)
        yield file.fileno()

"""Starts the fork server (`supervisor/forking.py`), and asks it for a supervisor for each task."""

import asyncio
import os
import socket
import subprocess
import sys
from pathlib import Path

_INHERITED = ("PATH", "HOME", "TZ", "LANG", "LANGUAGE")
_PACKAGES = Path(__file__).parents[2]
_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from raftctl.runner.supervisor.forking import serve; serve(int(sys.argv[2]))"
)


def inherited_environment() -> dict[str, str]:
    """Return the daemon's environment variables that tasks inherit. The others may hold secrets."""
    return {name: value for name, value in os.environ.items() if name in _INHERITED or name.startswith("LC_")}


class Spawner:
    """The daemon's connection to the fork server. The server is started again if it dies."""

    def __init__(self) -> None:
        self._start()

    def close(self) -> None:
        """Close the connection. The server exits once it has handled the pending requests, and supervisors run on."""
        self._socket.close()
        try:
            self._process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    async def spawn(self, directory: Path, lock: int, listener: socket.socket) -> None:
        """Request a supervisor for a task's directory, passing it the directory's lock and its listening socket."""
        while True:
            if self._process.poll() is not None:
                self.close()
                self._start()
            try:
                socket.send_fds(self._socket, [os.fsencode(directory)], [lock, listener.fileno()])
            except BlockingIOError:
                await asyncio.sleep(0.005)
            else:
                return

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        python = [sys.executable, "-I", "-S", *["-B"] * sys.dont_write_bytecode]
        with theirs:
            self._process = subprocess.Popen(
                [*python, "-c", _PROGRAM, _PACKAGES, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=inherited_environment(),
                start_new_session=True,
            )

"""One task's directory, as the daemon sees it. The supervisor's module describes what is in it."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec

from raftctl.runner import supervisor


class Launch(msgspec.Struct):
    task: str
    command: list[str]
    env: dict[str, str]
    timeout: float | None
    grace: float = 10.0
    output_limit: int = 64 * 2**20
    version: int = supervisor.VERSION


class Result(msgspec.Struct):
    pid: int | None
    exit_code: int
    ending: str | None
    """Why the supervisor ended the payload, if it did."""
    error: str | None
    cut: list[str]


class TaskDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.socket = path / supervisor.SOCKET
        self.work = path / supervisor.WORK

    @contextlib.contextmanager
    def lock(self) -> Iterator[int | None]:
        """The lock's descriptor, or None if a supervisor holds it. One that is sent a copy goes on holding it."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held = True
            except BlockingIOError:
                held = False
            yield descriptor if held else None
        finally:
            os.close(descriptor)

    def is_claimed(self) -> bool:
        return (self.path / supervisor.CLAIM).exists()

    def result(self) -> Result | None:
        try:
            return msgspec.json.decode((self.path / supervisor.CLAIM).read_bytes(), type=Result)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def crash(self) -> str | None:
        """What a supervisor that failed had to say."""
        try:
            return (self.path / supervisor.CRASH).read_text(errors="replace")[:500] or None
        except FileNotFoundError:
            return None

    def prepare(self, launch: Launch) -> None:
        """Write the launch, and an empty working directory. Only for a task that is not claimed."""
        shutil.rmtree(self.work, ignore_errors=True)
        self.work.mkdir()
        (self.path / supervisor.LAUNCH).write_bytes(msgspec.json.encode(launch))

    def read(self, stream: str, offset: int, size: int) -> bytes:
        try:
            with (self.path / stream).open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except FileNotFoundError:
            return b""

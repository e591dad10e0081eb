"""One task's directory, as the daemon sees it. `supervisor/contract.py` describes what is in it."""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from raftctl.runner.supervisor import protocol
from statemachine.kernel.errors import StorageError
from statemachine.model.jobs.spec import HealthSpec
from statemachine.runtime import files

T = TypeVar("T")

SHARED_ROOT = "/var/tmp"
"""Another user could not get through the data directory, so such a task works in a directory here."""
MAX_DEPTH = 100
"""Of the folders in a working directory that are looked into."""
_SHARED_PREFIX = "raftctl-task-"
_DAMAGE = msgspec.DecodeError, UnicodeDecodeError, RecursionError
_Small = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Versioned(msgspec.Struct):
    """All that every version of a launch, a claim or a greeting has in common."""

    version: int


class LaunchUser(msgspec.Struct):
    uid: int
    gid: int
    groups: list[int]


class LaunchService(msgspec.Struct):
    """For a service's task: how its node checks it, and where others find it."""

    ports: list[str]
    host: str
    local_host: str
    health: HealthSpec
    start_timeout: float = msgspec.field(name="start_patience")


class LaunchFence(msgspec.Struct):
    """For a task with a shared disk: when it must be gone, by the clock that counts suspend."""

    until: float
    warning: float
    """How long before that it gets its stop signal."""
    last_moment: float
    """And SIGKILL."""


class LaunchMount(msgspec.Struct, rename="pascal"):
    """As containerd gives it."""

    type: str
    source: str
    options: list[str] | None = None


class LaunchContainer(msgspec.Struct):
    runc: str
    config: dict[str, Any]
    rootfs: list[LaunchMount]
    namespace: str
    ip: str
    cgroup: str
    user: str
    handed_over: list[str]
    """The disks whose top is to be that user's."""
    targets: list[int | None]
    """For each port, where it listens. With none, that is the number that it has on the host."""
    is_forwarded: bool
    notes: list[str]

    def writable_layers(self) -> list[str]:
        """An overlay's upper folder, or else the container's own copy of its image."""
        copies = [mount.source for mount in self.rootfs if mount.type == "bind"]
        options = (option.partition("=") for mount in self.rootfs for option in mount.options or ())
        return copies + [folder for name, _, folder in options if name == "upperdir"]


class LaunchStorage(msgspec.Struct):
    """Where a task takes disk space, and how much it may take."""

    folders: list[str]
    """Its directory, and its working directory if that is elsewhere."""
    layers: list[str] = []
    """A container's writable layer. Only what has changed since `prepared_at` is the task's."""
    disks: list[str] = []
    """Its dir disks. They do not count towards its limit, and are never deleted."""
    limit: int = 0
    prepared_at: float = 0


class Launch(msgspec.Struct):
    task: str
    command: list[str]
    env: dict[str, str]
    timeout: float | None = None
    stop_signal: str = "TERM"
    grace: float = 10.0
    sidecars: dict[str, list[str]] = {}
    user: LaunchUser | None = None
    cgroups: list[str] = []
    oom_counter: str | None = None
    shared_oom_counter: str | None = None
    """For a task with no `oom_counter` of its own: one that counts the kills of other processes too."""
    memory_limit: int = 0
    storage: LaunchStorage | None = None
    unenforced: list[str] = []
    """The limits that the job states, and this node can't hold it to."""
    outputs: list[str] = []
    ports: list[str] = []
    """The variables in which it is told of ports."""
    serving: LaunchService | None = None
    volumes: list[str] = []
    fence: LaunchFence | None = None
    container: LaunchContainer | None = None
    output_limit: int = 64 * 2**20
    secret: str = msgspec.field(default_factory=lambda: secrets.token_hex(16))
    boot: str = msgspec.field(default_factory=protocol.boot_id)
    version: int = protocol.VERSION


class SupervisorIdentity(msgspec.Struct):
    pid: int
    ports: list[int]


class Exit(msgspec.Struct):
    pid: _Small | None
    exit_code: _Small | None
    started_at: float
    ended_at: float
    ending: str | None
    """Why the supervisor ended the payload, if it did."""
    error: str | None
    oom_kills: int
    shared_oom_kills: tuple[int, int] = (0, 0)
    """For a payload that died of SIGKILL: the shared counter's values shortly before and after that."""
    reported_no_space: bool = False
    """The payload failed, and its stderr ends with the system's words for ENOSPC."""
    files_deleted: bool = False


class FinalState(msgspec.Struct):
    sizes: dict[str, int]
    left_behind: int
    restarts: dict[str, int]

    def __post_init__(self) -> None:
        if not self.sizes.keys() >= set(protocol.STREAMS):
            raise ValueError("a stream is missing")


class TaskDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.socket = path / protocol.SOCKET
        self.work = path / protocol.WORK
        self._launch, self._disowned = path / protocol.LAUNCH, path / "disowned"

    @contextlib.contextmanager
    def lock(self) -> Iterator[int | None]:
        """The lock's descriptor, or None if a supervisor holds it. One that is sent a copy goes on holding it."""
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

    def is_locked(self) -> bool:
        with contextlib.suppress(FileNotFoundError), self.lock() as lock:
            return lock is None
        return False

    def is_prepared(self) -> bool:
        return self._launch.exists() or self._disowned.exists()

    def is_claimed(self) -> bool:
        return (self.path / protocol.CLAIM).exists()

    def require_known(self) -> None:
        """Otherwise a later release's task would pass for a damaged one, and be killed."""
        for found in (self._read_launch(Versioned), self._claim_line("claimant", Versioned)):
            if found and found.version > protocol.VERSION:
                raise StorageError(
                    f"{self.path} has format {found.version}, and this release reads {protocol.VERSION}. "
                    "Upgrade raftctl."
                )

    def launch(self) -> Launch | None:
        return self._read_launch(Launch)

    def supervisor(self) -> SupervisorIdentity | None:
        return self._claim_line("claimant", SupervisorIdentity)

    def exit(self) -> Exit | None:
        return self._claim_line("exit", Exit)

    def final_state(self) -> FinalState | None:
        """Once this is there, the supervisor has nothing more to do."""
        return self._claim_line("rest", FinalState)

    def crash(self) -> str | None:
        """What a supervisor that failed had to say."""
        with contextlib.suppress(OSError):
            return (self.path / protocol.CRASH).read_text(errors="replace")[:300] or None
        return None

    def clear_work(self, *, shared: bool = False) -> None:
        """Make an empty working directory. Only for a task that is not claimed."""
        if os.path.lexists(self.work):
            self.remove_work()
        if shared:  # Its parent is the daemon's, so that the task can't put a link in its place.
            parent = Path(tempfile.mkdtemp(prefix=_SHARED_PREFIX, dir=SHARED_ROOT))
            self.work.symlink_to(parent / protocol.WORK)
            parent.chmod(0o711)
        self.shared_work().mkdir(mode=0o700)

    def shared_work(self) -> Path:
        """Where another user's task works."""
        return self.work.readlink() if self.work.is_symlink() else self.work

    def write_launch(self, launch: Launch) -> None:
        with open(self._launch, "wb", opener=files.private) as file:
            file.write(msgspec.json.encode(launch))

    def write_secrets(self, values: dict[str, bytes]) -> None:
        with open(self.path / protocol.SECRETS, "wb", opener=files.private) as file:
            file.write(b"\0".join(os.fsencode(variable) + b"=" + value for variable, value in values.items()))

    def delete_secrets(self) -> None:
        with contextlib.suppress(OSError):
            (self.path / protocol.SECRETS).unlink()

    def disown(self) -> None:
        """If a supervisor of ours is there after all, it sees this, and kills its task."""
        with contextlib.suppress(OSError):
            self._launch.rename(self._disowned)

    def folders(self) -> list[str]:
        """This directory, and the working directory if that is elsewhere."""
        return [str(self.path), *[str(self.shared_work())] * self.work.is_symlink()]

    def size(self) -> int:
        roots = map(Path, self.folders())
        total = 0
        for folder, _, names in (entry for root in roots for entry in walk(root)):
            for name in names:
                with contextlib.suppress(OSError):
                    total += os.lstat(os.path.join(folder, name)).st_blocks * 512
        return total

    def remove(self) -> None:
        self.remove_work()
        remove_tree(self.path)

    def remove_work(self) -> None:
        if not self.work.is_symlink():
            remove_tree(self.work)
            return
        parent = self.work.readlink().parent
        if parent.parent == Path(SHARED_ROOT) and parent.name.startswith(_SHARED_PREFIX):
            remove_tree(parent)
        self.work.unlink()

    def _read_launch(self, kind: type[T]) -> T | None:
        for path in (self._launch, self._disowned):
            with contextlib.suppress(OSError, *_DAMAGE):
                return msgspec.json.decode(path.read_bytes(), type=kind)
        return None

    def _claim_line(self, line: str, kind: type[T]) -> T | None:
        offset, size = protocol.CLAIM_LINES[line]
        with contextlib.suppress(FileNotFoundError, *_DAMAGE):
            return msgspec.json.decode(self._read_claim()[offset : offset + size], type=kind)
        return None

    def _read_claim(self) -> bytes:
        claim = self.path / protocol.CLAIM
        try:
            return claim.read_bytes()
        except PermissionError:  # A stray `chmod` by the task must not stop the node.
            self.path.chmod(0o700)
            claim.chmod(0o600)
            return claim.read_bytes()


def walk(top: Path, on_error: Callable[[OSError], None] = lambda _: None) -> Iterator[tuple[str, list[str], list[str]]]:
    """As `os.walk`, which recurses: a task can nest more folders than that survives."""
    for folder, folders, names in os.walk(top, onerror=on_error):
        if folder.count("/") - str(top).count("/") > MAX_DEPTH:
            on_error(OSError(errno.ELOOP, f"it is more than {MAX_DEPTH} folders deep", folder))
            folders.clear()
        else:
            yield folder, folders, names


def remove_tree(path: Path) -> None:
    """Also through folders that a task has made read-only. Root needs no help with those."""
    with contextlib.suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        if os.geteuid():
            path.chmod(0o700)
            for folder, folders, _ in walk(path):
                for inner in (Path(folder, name) for name in folders):
                    if not inner.is_symlink():
                        inner.chmod(0o700)
        try:
            shutil.rmtree(path)
        except RecursionError:
            if subprocess.run(["rm", "-rf", "--", path], stderr=subprocess.DEVNULL, check=False).returncode:
                raise OSError("its folders are nested too deeply") from None

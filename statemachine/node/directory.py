"""A node's data directory: where each thing is, who may use it, and the file that says which node it is."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from statemachine.kernel.errors import Conflict, DiskFull, Diverged, Error, Invalid, NotFound, Removed, StorageError
from statemachine.runtime import files, forks
from transports.address import Address, ListenAddress

FORMAT = 1
_LOCK_TRIES = 10
_ERROR_BYTES = 2048


class Document(msgspec.Struct, frozen=True, kw_only=True):
    """A JSON file in the directory."""

    format: int = FORMAT


class NodeFile(Document, frozen=True):
    id: str
    name: str
    key: str
    """The fingerprint that the cluster has pinned."""
    authority: str
    """The certificate of the cluster's CA."""
    incarnation: str
    address: Address | None
    listen: ListenAddress
    advertise: str | None = None
    role: str = "manager"
    tenure: int = 0
    managers: dict[str, Address] = {}
    """What each advertised, when this node last heard."""
    dialled: dict[str, Address] = {}
    """Where an operator told this node to find one."""


class _Ban(Document, frozen=True):
    removed: bool
    reason: str


D = TypeVar("D", bound=Document)


def default_path() -> Path:
    if chosen := os.environ.get("RAFTCTL_DATA_DIR"):
        return Path(chosen)
    if os.geteuid() == 0:
        return Path("/var/lib/raftctl")
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "raftctl"


def read_document(path: Path, kind: type[D]) -> D | None:
    try:
        content = path.read_bytes()
        if (found := msgspec.json.decode(content, type=Document).format) != FORMAT:
            raise StorageError(f"{path} has format {found}, and this release reads {FORMAT}. Upgrade raftctl.")
        return msgspec.json.decode(content, type=kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StorageError(f"{path} is damaged: {error}") from None


def write_document(path: Path, document: Document) -> None:
    files.replace(path, msgspec.json.format(msgspec.json.encode(document)) + b"\n")


class DataDirectory:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(default_path() if path is None else path).expanduser().absolute()
        self.socket = self.path / "raftctl.sock"
        self.raft = self.path / "raft"
        self.tasks = self.path / "tasks"
        self.disks = self.path / "disks"
        self.containers = self.path / "containers"
        self.node_file = self.path / "node.json"
        self.key = self.path / "node.key"
        self.certificate = self.path / "node.crt"
        self.authority_certificate = self.path / "ca.crt"
        self.static_cluster = self.path / "peers.json"
        self._ban = self.path / "halted.json"
        self.log = self.path / "daemon.log"
        self._last_error = self.path / "last-error"
        self._lock = self.path / "lock"
        self._unfinished = self.path / "unfinished"

    def node(self) -> NodeFile | None:
        return read_document(self.node_file, NodeFile)

    def require_node(self) -> NodeFile:
        if (node := self.node()) is None:
            raise NotFound(
                f"there is no node in {self.path}.\n"
                "Run `raftctl bootstrap` or `raftctl join`. If this was a manager whose data is lost, "
                "first run `raftctl node rm` for it on another manager."
            )
        return node

    def ban(self, error: Removed) -> None:
        """Record why this node must never start again."""
        write_document(self._ban, _Ban(removed=True, reason=str(error)))

    def check_not_halted(self) -> None:
        if ban := read_document(self._ban, _Ban):
            raise (Removed if ban.removed else Diverged)(ban.reason)

    def last_error(self) -> str:
        """Why the node last stopped, if it was not told to."""
        with contextlib.suppress(OSError):
            return self._last_error.read_text(errors="replace").strip()
        return ""

    @contextlib.contextmanager
    def recording_errors(self) -> Iterator[None]:
        """Leave the reason why a node stops where `raftctl status` finds it."""
        try:
            try:
                yield
            except OSError as error:
                if files.is_disk_full(error):
                    raise self._out_of_space() from None
                raise StorageError(f"cannot use {error.filename or self.path}: {error.strerror}") from None
            except DiskFull:
                raise self._out_of_space() from None
        except Error as error:
            if self.node_file.exists():
                self.set_last_error(str(error))
            raise

    def _out_of_space(self) -> DiskFull:
        """The file that could not be written is not named: it is seldom the one that has filled the disk."""
        from statemachine.node import free_space  # It loads the model, which a client has no use for.

        return DiskFull(f"{self.path} is out of disk space.\n{free_space.advice(self.path)}")

    def set_last_error(self, text: str) -> None:
        """The file is padded and written in place, so that there is room to say that the disk is full."""
        with contextlib.suppress(OSError):
            descriptor = os.open(self._last_error, os.O_WRONLY | os.O_CREAT, 0o600)
            with open(descriptor, "wb", buffering=0) as file:
                file.write(text.encode(errors="replace")[:_ERROR_BYTES].ljust(_ERROR_BYTES))

    def is_in_use(self) -> bool:
        try:
            with self._lock.open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            raise StorageError(f"cannot use {self.path}: {error.strerror}") from None
        return False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the directory, making it if need be. One that ends up with nothing in it is left as it was found."""
        made = self._make()
        with open(self._lock, "ab", opener=files.private) as lock, forks.not_inherited(lock.fileno()):
            self._acquire(lock.fileno())
            try:
                yield
            finally:
                if os.listdir(self.path) == [self._lock.name]:
                    self._lock.unlink()
                    if made:
                        self.path.rmdir()

    def begin_setup(self) -> None:
        """Clear what a set-up that was cut short left behind, apart from the key, which may have been enrolled."""
        if self.raft.exists() and not self._unfinished.exists():
            raise StorageError(f"{self.path} holds a log, but {self.node_file.name} is missing. Nothing was changed.")
        files.replace(self._unfinished, b"")
        self._remove_raft()

    def finish_setup(self, node: NodeFile) -> None:
        write_document(self.node_file, node)
        self._unfinished.unlink()
        files.sync_directory(self.path)

    def abandon_setup(self) -> None:
        self._remove_raft()
        for path in (self.key, self.certificate, self.authority_certificate, self._unfinished):
            path.unlink(missing_ok=True)

    def _make(self) -> bool:
        try:
            made = not self.path.exists()
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            found = set(os.listdir(self.path)) - {"lost+found"}
            if found and not found & {self._lock.name, self.node_file.name}:
                raise Invalid(f"{self.path} holds other files. Pick an empty directory with --data-dir.")
            self.path.chmod(0o700)
            if made:
                files.sync_directory(self.path.parent)
        except OSError as error:
            raise StorageError(f"cannot use {self.path}: {error.strerror}. Pick another with --data-dir.") from None
        return made

    def _acquire(self, lock: int) -> None:
        for _ in range(_LOCK_TRIES):  # `is_in_use` holds the lock for an instant.
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.01)
        raise Conflict(f"another process is using {self.path}")

    def _remove_raft(self) -> None:
        import shutil  # It loads three compressors, which a client has no use for.

        shutil.rmtree(self.raft, ignore_errors=True)

"""`instances.json`: the starts that a data directory has seen, and where it was when the cluster last accepted one.

`model/cluster/identity.py` explains how the cluster uses them.
"""

import contextlib
import secrets
from pathlib import Path

from msgspec.structs import replace

from statemachine.node.directory import DataDirectory, Document, read_document

_KEPT_AT_EACH_END = 64
"""Of starts that the cluster has not accepted. The holder is the first of them, or one of the latest."""


class InstanceFile(Document, frozen=True):
    instances: tuple[str, ...] = ()
    """The oldest first, from the last that the cluster is known to have accepted."""
    generation: int = 0
    place: str | None = None
    """What `place_of` gave when a start was last accepted. None for a directory of release 0.1."""
    refusal: tuple[str, str] | None = None
    """In which incarnation of the cluster this directory was found to be a second copy, and the error."""

    def with_new_instance(self) -> "InstanceFile":
        first, rest = self.instances[:_KEPT_AT_EACH_END], self.instances[_KEPT_AT_EACH_END:]
        return replace(self, instances=(*first, *rest[-_KEPT_AT_EACH_END:], secrets.token_hex(8)), refusal=None)


def path_in(directory: DataDirectory) -> Path:
    return directory.path / "instances.json"


def read(directory: DataDirectory) -> InstanceFile:
    return read_document(path_in(directory), InstanceFile) or InstanceFile()


def place_of(directory: DataDirectory) -> str:
    """Names these very files during this boot. A rename keeps it. A copy, even over the same path, and a reboot do not.

    An inode's number can be used again, but its change time cannot be set. The key is a file that is never rewritten.
    """
    with contextlib.suppress(OSError):
        key, boot = directory.key.stat(), Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {key.st_dev} {key.st_ino} {key.st_ctime_ns}"
    return ""


def is_in_place(directory: DataDirectory) -> bool:
    return bool(place := place_of(directory)) and place == read(directory).place


def may_be_a_copy(directory: DataDirectory) -> bool:
    """Whether processes that this directory names may belong to another copy of it on this machine."""
    return path_in(directory).exists() and not is_in_place(directory)

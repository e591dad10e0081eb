"""`instances.json`, which lists a node's recent starts, and lets it notice that its data directory was copied.

Each start of a node is an instance with a random ID. `model/cluster/identity.py` explains how the cluster uses these to
let only one process hold a node's identity.
"""

import contextlib
import secrets
from pathlib import Path

from msgspec.structs import replace

from statemachine.node.directory import DataDirectory, Document, read_document

_KEPT_AT_EACH_END = 64
"""How many of the oldest, and of the newest, unaccepted starts `instances.json` keeps.

The start that holds the node's identity is either the first in the list or one of the latest.
"""


class InstanceFile(Document, frozen=True):
    """The content of `instances.json`."""

    instances: tuple[str, ...] = ()
    """The IDs of the node's starts, oldest first, beginning with the last that is known to have been accepted."""
    generation: int = 0
    place: str | None = None
    """The directory's boot and inode at its last accepted start (see `place_of`). Release 0.1 did not record this."""
    refusal: tuple[str, str] | None = None
    """The cluster's incarnation and the error, if the cluster has refused this directory as a second copy."""

    def with_new_instance(self) -> "InstanceFile":
        """Return a copy of this record that lists one more start, and no refusal."""
        first, rest = self.instances[:_KEPT_AT_EACH_END], self.instances[_KEPT_AT_EACH_END:]
        return replace(self, instances=(*first, *rest[-_KEPT_AT_EACH_END:], secrets.token_hex(8)), refusal=None)


def read(directory: DataDirectory) -> InstanceFile:
    """Read a directory's `instances.json`. A missing file counts as an empty one."""
    return read_document(directory.instances, InstanceFile) or InstanceFile()


def place_of(directory: DataDirectory) -> str:
    """Return a string that identifies this copy of the directory during this boot, or "" if that fails.

    Renaming the directory keeps the string. Copying it, even over the same path, or rebooting changes it. It includes
    the key file's change time, which cannot be set, because inode numbers are reused. That file is never rewritten.
    """
    with contextlib.suppress(OSError):
        key, boot = directory.key.stat(), Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {key.st_dev} {key.st_ino} {key.st_ctime_ns}"
    return ""


def is_in_place(directory: DataDirectory) -> bool:
    """Return whether the directory was neither copied nor its machine rebooted since its last accepted start."""
    return bool(place := place_of(directory)) and place == read(directory).place


def may_be_a_copy(directory: DataDirectory) -> bool:
    """Return whether the processes that this directory names may belong to another copy of it on this machine."""
    return directory.instances.exists() and not is_in_place(directory)

"""Checks the format version of the folders `tasks/`, `disks/` and `containers/` in a node's data directory.

The version covers whatever has no version of its own there: the names of folders, the contents of a volume's folder,
and the files of ended tasks. So a release that raises the supervisor's `protocol.VERSION` must raise `FORMAT` too,
before it starts a task.
"""

import msgspec

from statemachine.kernel.errors import StorageError, require_format
from statemachine.node.directory import DataDirectory
from statemachine.runtime import files

FORMAT = 1
_FILE = "layout.json"


class _Layout(msgspec.Struct):
    """The contents of `layout.json`."""

    format: int


def require_known(directory: DataDirectory) -> None:
    """Raise `StorageError` if a later release laid out the data directory's `tasks/`, `disks/` and `containers/`.

    Call this before anything reads those folders. A data directory that has no version yet is given the current one.
    """
    path = directory.path / _FILE
    if not path.exists():
        files.replace(path, msgspec.json.encode(_Layout(FORMAT)) + b"\n")
    try:
        found = msgspec.json.decode(path.read_bytes(), type=_Layout).format
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StorageError(f"{path} is damaged: {error}", code="storage_damaged") from None
    require_format(path, found, FORMAT)

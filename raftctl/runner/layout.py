"""The version of how a node lays out `tasks/`, `disks/` and `containers/`.

It covers what has no version of its own there: the names of folders, what a volume's holds, and ended tasks' files.
So a release that raises `contract.VERSION` raises this too, before it starts a task.
"""

import msgspec

from statemachine.kernel.errors import StorageError
from statemachine.node.directory import DataDirectory
from statemachine.runtime import files

FORMAT = 1
_FILE = "layout.json"


class _Layout(msgspec.Struct):
    format: int


def require_known(directory: DataDirectory) -> None:
    """Before anything in those folders is looked at. A directory that has no version yet is given this one."""
    path = directory.path / _FILE
    if not path.exists():
        files.replace(path, msgspec.json.encode(_Layout(FORMAT)) + b"\n")
    try:
        found = msgspec.json.decode(path.read_bytes(), type=_Layout).format
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StorageError(f"{path} is damaged: {error}") from None
    if found > FORMAT:
        raise StorageError(f"{path} has format {found}, and this release reads {FORMAT}. Upgrade raftctl.")

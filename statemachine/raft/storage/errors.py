"""The errors that a manager raises when the files of its log are damaged or cannot be used."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from statemachine.kernel.errors import DiskFull, StorageError
from statemachine.runtime import files

_REJOIN = (
    "Nothing damaged was applied. To rejoin from the other managers, run `raftctl node rm` for this node on one of "
    "them, delete this data directory, and `raftctl join` again. With no other manager, restore a backup."
)


def damaged(path: Path, cause: str) -> StorageError:
    return StorageError(f"{path} is damaged: {cause}.\n{_REJOIN}", code="storage_damaged")


def explained(path: Path, error: OSError) -> StorageError:
    """Return the error to raise for a failed use of a file."""
    if isinstance(error, FileNotFoundError):
        return damaged(path, "it is missing")
    if files.is_disk_full(error):
        return DiskFull(f"cannot write to {path}: the disk is full")
    return StorageError(f"cannot use {path}: {error}. Fix that, then run `raftctl start`.")


@contextlib.contextmanager
def using(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `StorageError` that names the file."""
    try:
        yield
    except OSError as error:
        raise explained(path, error) from None

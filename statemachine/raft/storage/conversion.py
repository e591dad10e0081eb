"""Encrypts a stopped manager's log and snapshot, decrypts them, or changes their key.

They are copied to a new directory, which replaces the old one once it is complete and durable. Replacing takes two
renames, so a crash leaves one of three states, from each of which `clean_up` arrives at one whole log:

| directories | meaning |
| `raft`, `raft.new` | The copy may be incomplete |
| `raft.old`, `raft.new` | The copy is complete, and has to be renamed |
| `raft`, `raft.old` | The copy is in place, and the old files have to be deleted |
"""

import contextlib
import shutil
from pathlib import Path

from statemachine.protocol.encryption import Key
from statemachine.raft.storage.disk import DiskStorage
from statemachine.runtime import files

_COPY_BYTES = 4 * 2**20


def current(directory: Path) -> Path:
    """Return where the whole log is. That is `directory`, unless a crash came between the two renames."""
    is_between_renames = not directory.exists() and directory.with_suffix(".old").exists()
    return directory.with_suffix(".new") if is_between_renames else directory


def clean_up(directory: Path) -> None:
    """Put a complete copy in place, and delete whatever else a conversion has left."""
    if (whole := current(directory)) != directory:
        whole.rename(directory)
    for leftover in (directory.with_suffix(".new"), directory.with_suffix(".old")):
        if leftover.exists():
            files.sync_directory(directory.parent)  # The renames must be durable before the old files go.
            shutil.rmtree(leftover)
            files.sync_directory(directory.parent)


def convert(directory: Path, old: Key | None, new: Key | None) -> None:
    """Replace the log in `directory`, which has the key `old`, with a copy that has `new`. None means unencrypted."""
    try:
        with (
            contextlib.closing(DiskStorage(directory, old)) as source,
            contextlib.closing(DiskStorage(directory.with_suffix(".new"), new, create=True)) as copy,
        ):
            _copy(source, copy)
        directory.rename(directory.with_suffix(".old"))
        files.sync_directory(directory.parent)
    finally:
        clean_up(directory)


def _copy(source: DiskStorage, copy: DiskStorage) -> None:
    head, _ = source.load()
    if index := head.snapshot.index:
        offset, is_complete = 0, False
        while not is_complete:
            try:
                data = source.read_snapshot(index, offset, _COPY_BYTES)
            except ValueError as error:
                raise source.damaged_snapshot(index, str(error)) from None
            copy.write_draft(offset, data)
            offset, is_complete = offset + len(data), len(data) < _COPY_BYTES
        copy.publish_draft(index)
    while index < head.last_index:
        copy.save(head, entries := source.read_entries(index + 1, _COPY_BYTES))
        index += len(entries)
    copy.save(head, [], list(source.load_digests().items()))

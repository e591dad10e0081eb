"""Durable file writes: after a power loss, a file has either its old content or its new content."""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def is_disk_full(error: OSError) -> bool:
    """Return whether an error means that the file system is full or the user's quota is used up."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def sync_directory(path: Path) -> None:
    """Flush a directory to disk, so that files that were created, renamed or deleted in it stay that way."""
    if sys.platform == "win32":  # Windows cannot open a directory.
        return
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked_directory(path: Path) -> Iterator[None]:
    """Wait for an advisory lock on a directory, and hold it during the block. Windows has no such lock."""
    with contextlib.ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            held.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_DIRECTORY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def copy_access(source: os.stat_result, file: BinaryIO) -> None:
    """Give a file the owner and mode of another. On Windows, a file takes its permissions from its folder."""
    if sys.platform != "win32":
        os.fchown(file.fileno(), source.st_uid, source.st_gid)
        os.fchmod(file.fileno(), stat.S_IMODE(source.st_mode))


def private(path: str, flags: int) -> int:
    """Open a file so that, if it is created, only its owner may read it. Pass this as `open`'s `opener`."""
    return os.open(path, flags, 0o600)


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    """Read `size` bytes of a file from `offset`, or fewer at its end."""
    file.seek(offset)
    return file.read(size)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a new private file, which atomically and durably replaces `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name}.new")
    temporary.unlink(missing_ok=True)
    try:
        with open(temporary, "xb", opener=private) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_directory(path.parent)


def replace(path: Path, content: bytes) -> None:
    """Atomically and durably replace the file at `path` with a private file that holds `content`."""
    with replacing(path) as file:
        file.write(content)

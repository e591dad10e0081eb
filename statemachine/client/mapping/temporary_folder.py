"""A map's temporary folder, which a later map deletes if its program was killed before it could.

A program locks its folder before it writes anything there, and the kernel ends that lock when the program dies. So a
folder that has files and no lock is abandoned. Only this host's folders are judged, because a network file system may
not share locks. Windows has no such locks, and nothing is deleted there.
"""

import contextlib
import os
import shutil
import socket
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """Delete this user's abandoned folders, and make a new one that lasts for the block."""
    prefix = f"raftctl-map-{zlib.crc32(socket.gethostname().encode()):08x}-"
    for other in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        with contextlib.suppress(OSError):
            if any(other.iterdir()):
                with _locking(other) as is_abandoned:
                    if is_abandoned:
                        shutil.rmtree(other)
    with tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as name, _locking(Path(name)):
        yield Path(name)


@contextlib.contextmanager
def _locking(folder: Path) -> Iterator[bool]:
    """Lock a folder of this user's for the block, without waiting. Yield whether that worked."""
    with contextlib.ExitStack() as held:
        is_locked = False
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
                if is_own := os.fstat(descriptor).st_uid == os.geteuid():
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_locked = is_own
        yield is_locked

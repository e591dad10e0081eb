"""Checks the path of a shared disk, with a timeout.

If the disk's file server is down, the check may never return. So it runs on a thread that nothing waits for.
"""

import asyncio
import concurrent.futures
import errno
import os
from pathlib import Path

from statemachine.runtime.threads import DaemonThreads

_TIMEOUT = 20.0
_lookups: dict[str, concurrent.futures.Future[str | None]] = {}
"""The pending check of each path. A path that hangs takes only one thread, and none from the daemon's shared pool."""


async def require(path: str) -> Path:
    """Return a shared disk's path, or raise `OSError` if it is not a directory, has a symbolic link in it, or hangs."""
    for done in [each for each, lookup in _lookups.items() if lookup.done()]:
        del _lookups[done]
    if path not in _lookups:
        _lookups[path] = DaemonThreads().submit(_resolve, path)
    try:
        async with asyncio.timeout(_TIMEOUT):
            real = await asyncio.wrap_future(_lookups[path])
    except TimeoutError:
        raise OSError(errno.EIO, f"{path} has not answered for {_TIMEOUT:g}s") from None
    if real is None:
        raise FileNotFoundError(errno.ENOENT, f"there is no directory {path}")
    if Path(real) != Path(path):  # The cluster keeps disks apart by comparing their paths as text.
        raise OSError(errno.ELOOP, f"{path} leads through a symbolic link. Give the disk its real path, {real}")
    return Path(path)


def _resolve(path: str) -> str | None:
    return os.path.realpath(path) if os.path.isdir(path) else None

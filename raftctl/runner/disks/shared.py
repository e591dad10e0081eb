"""Looking at a shared disk's path. If its server is away that may never return, so nothing waits for the thread."""

import asyncio
import concurrent.futures
import errno
import os
from pathlib import Path

from statemachine.runtime.threads import DaemonThreads

_TIMEOUT = 20.0
_looks: dict[str, concurrent.futures.Future[str | None]] = {}
"""A path that hangs takes one thread, however often it is asked for, and none from the pool that other work needs."""


async def require(path: str) -> Path:
    for done in [each for each, look in _looks.items() if look.done()]:
        del _looks[done]
    if path not in _looks:
        _looks[path] = DaemonThreads().submit(_resolve, path)
    try:
        async with asyncio.timeout(_TIMEOUT):
            real = await asyncio.wrap_future(_looks[path])
    except TimeoutError:
        raise OSError(errno.EIO, f"{path} has not answered for {_TIMEOUT:g}s") from None
    if real is None:
        raise FileNotFoundError(errno.ENOENT, f"there is no directory {path}")
    if Path(real) != Path(path):  # The cluster keeps disks apart by comparing their paths as text.
        raise OSError(errno.ELOOP, f"{path} leads through a symbolic link. Give the disk its real path, {real}")
    return Path(path)


def _resolve(path: str) -> str | None:
    return os.path.realpath(path) if os.path.isdir(path) else None

"""What asyncio lacks for processes and descriptors: waiting without reaping or reading, and a write that can't fail."""

import asyncio
from collections.abc import Sequence

from raftctl.runner.linux import libc


async def await_exit(pid: int) -> None:
    """Wait until a process has exited, without reaping it."""
    with libc.closing(libc.pidfd_open(pid)) as pidfd:
        await await_readable(pidfd)


async def await_readable(descriptor: int) -> None:
    await await_ready(readable=[descriptor])


async def await_ready(*, readable: Sequence[int] = (), writable: Sequence[int] = ()) -> None:
    """Wait until one of these descriptors can be read, or written, without blocking."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    try:
        for descriptor in readable:
            loop.add_reader(descriptor, ready.set)
        for descriptor in writable:
            loop.add_writer(descriptor, ready.set)
        await ready.wait()
    finally:
        for descriptor in readable:
            loop.remove_reader(descriptor)
        for descriptor in writable:
            loop.remove_writer(descriptor)


def send(writer: asyncio.StreamWriter, data: bytes) -> None:
    """Write to a stream, or drop the data if the stream is closed. The stream's reader reports the closure.

    A plain write to a closed stream raises `RuntimeError` with uvloop.
    """
    if not writer.is_closing():
        writer.write(data)

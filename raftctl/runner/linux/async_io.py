"""What asyncio lacks for processes and descriptors: waiting without reaping or reading, and a write that can't fail."""

import asyncio

from raftctl.runner.linux import libc


async def await_exit(pid: int) -> None:
    """Wait until a process has exited, without reaping it."""
    with libc.closing(libc.pidfd_open(pid)) as pidfd:
        await await_readable(pidfd)


async def await_readable(descriptor: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)


def send(writer: asyncio.StreamWriter, data: bytes) -> None:
    """Write to a stream, or drop the data if the stream is closed. The stream's reader reports the closure.

    A plain write to a closed stream raises `RuntimeError` with uvloop.
    """
    if not writer.is_closing():
        writer.write(data)

"""Waiting for a child to exit, without reaping it."""

import asyncio
import os

from raftctl.runner import libc


async def await_exit(pid: int) -> None:
    loop, exited, handle = asyncio.get_running_loop(), asyncio.Event(), libc.pidfd_open(pid)
    loop.add_reader(handle, exited.set)
    try:
        await exited.wait()
    finally:
        loop.remove_reader(handle)
        os.close(handle)

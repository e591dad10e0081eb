"""Waiting for a child to exit, without reaping it, or for a word from it."""

import asyncio
import os

from raftctl.runner.linux import libc


async def await_exit(pid: int) -> None:
    handle = libc.pidfd_open(pid)
    try:
        await await_readable(handle)
    finally:
        os.close(handle)


async def await_readable(handle: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(handle, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(handle)

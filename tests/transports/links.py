"""Helpers that the tests of links share."""

import asyncio
import contextlib

DEADLINE = 10


async def soon(awaitable):
    async with asyncio.timeout(DEADLINE):
        return await awaitable


@contextlib.asynccontextmanager
async def running(coroutine):
    """Run `coroutine` in the background for the duration of the block. If it raises, the test fails."""
    task = asyncio.create_task(coroutine)
    try:
        yield task
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def echo(link):
    link.attach(link.send)
    await link.wait_closed()


async def echoed(link, frame):
    link.send(frame)
    return await soon(link.receive())

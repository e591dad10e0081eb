"""Runs one piece of work for each record that asks for it, for as long as it does."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from typing import TypeVar

from statemachine.runtime.concurrency import race, stop

R = TypeVar("R")


async def run_workers(
    updates: AsyncIterator[dict[str, R]], purpose: Callable[[R], Hashable | None], work: Callable[[R], Awaitable[None]]
) -> None:
    """A record whose `purpose` changes has its errand stopped, and the next begins when that has ended."""
    errands: dict[str, tuple[Hashable, asyncio.Task[None]]] = {}
    unfinished: dict[asyncio.Task[None], None] = {}
    failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(record: R, before: "asyncio.Task[None] | None") -> None:
        if before:
            await asyncio.gather(before, return_exceptions=True)
        await work(record)

    def note_end(task: "asyncio.Task[None]") -> None:
        del unfinished[task]
        if not task.cancelled() and (error := task.exception()) and not failure.done():
            failure.set_exception(error)

    async def follow() -> None:
        async for rows in updates:
            wanted = {key: aim for key, record in rows.items() if (aim := purpose(record)) is not None}
            ended = {key: errands.pop(key)[1] for key, (aim, _) in list(errands.items()) if wanted.get(key) != aim}
            for task in ended.values():
                task.cancel()
            for key in wanted.keys() - errands.keys():
                errands[key] = wanted[key], (task := asyncio.create_task(run(rows[key], ended.get(key))))
                unfinished[task] = None
                task.add_done_callback(note_end)

    async def await_failure() -> None:
        await failure

    try:
        await race(follow(), await_failure())
    finally:
        await stop(*unfinished)

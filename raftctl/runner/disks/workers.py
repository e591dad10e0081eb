"""Runs a background worker for each record of a watch that needs one. Volumes and leases are both handled so."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from typing import TypeVar

from statemachine.runtime.concurrency import race, stop

R = TypeVar("R")


async def run_workers(
    updates: AsyncIterator[dict[str, R]], purpose: Callable[[R], Hashable | None], work: Callable[[R], Awaitable[None]]
) -> None:
    """Run `work` once for each record whose `purpose` is not None, until cancelled or until a worker raises.

    If a record's purpose changes or the record is deleted, its worker is cancelled. The worker for the new purpose
    starts only when the old one has ended.
    """
    workers: dict[str, tuple[Hashable, asyncio.Task[None]]] = {}
    unfinished: dict[asyncio.Task[None], None] = {}
    failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(record: R, before: "asyncio.Task[None] | None") -> None:
        if before:
            await asyncio.gather(before, return_exceptions=True)
        await work(record)

    def on_done(task: "asyncio.Task[None]") -> None:
        del unfinished[task]
        if not task.cancelled() and (error := task.exception()) and not failure.done():
            failure.set_exception(error)

    async def follow() -> None:
        async for rows in updates:
            wanted = {key: goal for key, record in rows.items() if (goal := purpose(record)) is not None}
            ended = {key: workers.pop(key)[1] for key, (goal, _) in list(workers.items()) if wanted.get(key) != goal}
            for task in ended.values():
                task.cancel()
            for key in wanted.keys() - workers.keys():
                workers[key] = wanted[key], (task := asyncio.create_task(run(rows[key], ended.get(key))))
                unfinished[task] = None
                task.add_done_callback(on_done)

    async def await_failure() -> None:
        await failure

    try:
        await race(follow(), await_failure())
    finally:
        await stop(*unfinished)

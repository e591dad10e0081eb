"""Runs a background worker for each watched record that has work pending, such as a volume or a lease."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from typing import TypeVar

R = TypeVar("R")


async def run_workers(
    updates: AsyncIterator[dict[str, R]], purpose: Callable[[R], Hashable | None], work: Callable[[R], Awaitable[None]]
) -> None:
    """Run `work` once for each record whose `purpose` is not None, until cancelled or until a worker raises.

    If a record's purpose changes or the record is deleted, its worker is cancelled. The worker for the new purpose
    starts only when the old one has ended.
    """
    workers: dict[str, tuple[Hashable, asyncio.Task[None]]] = {}

    async def run(record: R, before: "asyncio.Task[None] | None") -> None:
        if before:
            await asyncio.gather(before, return_exceptions=True)
        await work(record)

    try:
        async with asyncio.TaskGroup() as group:
            async for rows in updates:
                wanted = {key: goal for key, record in rows.items() if (goal := purpose(record)) is not None}
                outdated = [key for key, (goal, _) in workers.items() if wanted.get(key) != goal]
                cancelled = {key: workers.pop(key)[1] for key in outdated}
                for task in cancelled.values():
                    task.cancel()
                for key in wanted.keys() - workers.keys():
                    workers[key] = wanted[key], group.create_task(run(rows[key], cancelled.get(key)))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None

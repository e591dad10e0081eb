"""Elects one worker of a FastAPI service to run a scheduler, across any number of machines:

gunicorn one_scheduler:api --workers 4 --worker-class uvicorn_worker.UvicornWorker
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

from fastapi import FastAPI

import statemachine as sm

cluster = sm.connect_async()  # The client connects on first use, so it can be created before gunicorn forks.


async def run_scheduler(held: sm.AsyncHeld) -> None:
    """Run the scheduler in the elected worker. This coroutine is cancelled when the worker loses the lock."""
    while True:
        await cluster.kv.put("scheduler/pid", str(os.getpid()), if_held=held)
        await asyncio.sleep(1)


@contextlib.asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with cluster, cluster.elect("scheduler", run_scheduler, ttl=3):
        yield


api = FastAPI(lifespan=lifespan)


@api.get("/scheduler")
async def scheduler() -> int | None:
    entry = await cluster.kv.get("scheduler/pid")
    return int(entry.value) if entry else None

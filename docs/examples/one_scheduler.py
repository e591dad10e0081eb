"""One scheduler among the workers of a FastAPI service, on any number of machines:

gunicorn one_scheduler:api --workers 4 --worker-class uvicorn_worker.UvicornWorker
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

from fastapi import FastAPI

import statemachine as sm

cluster = sm.connect_async()  # It dials on first use, so it may be made before gunicorn forks.


async def run_scheduler(held: sm.AsyncHeld) -> None:
    """Runs in one worker at a time. It is cancelled when that worker is no longer the one."""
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

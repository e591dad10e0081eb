"""One worker runs for each record that needs one, and never two at once for the same record."""

import asyncio

import pytest

from raftctl.runner.disks.workers import run_workers
from statemachine.runtime.concurrency import running

DEADLINE = 30


async def stream(queue):
    while True:
        yield await queue.get()


async def test_a_worker_starts_only_when_the_one_that_it_replaces_has_ended():
    updates, events = asyncio.Queue(), asyncio.Queue()

    async def work(record):
        events.put_nowait(f"start {record}")
        try:
            await asyncio.Event().wait()
        finally:
            for _ in range(10):
                await asyncio.sleep(0)
            events.put_nowait(f"end {record}")

    async with asyncio.timeout(DEADLINE), running(run_workers(stream(updates), str, work)):
        updates.put_nowait({"volume": "copy"})
        assert await events.get() == "start copy"
        updates.put_nowait({"volume": "copy"})
        updates.put_nowait({"volume": "delete"})
        assert [await events.get(), await events.get()] == ["end copy", "start delete"]

    assert (events.get_nowait(), events.empty()) == ("end delete", True)


async def test_the_error_of_one_worker_stops_the_others_and_is_raised_as_it_is():
    (updates := asyncio.Queue()).put_nowait({"a": "good", "b": "bad"})
    started, stopped = asyncio.Event(), asyncio.Event()

    async def work(record):
        if record == "bad":
            await started.wait()
            raise KeyError(record)
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    with pytest.raises(KeyError, match="bad"):
        async with asyncio.timeout(DEADLINE):
            await run_workers(stream(updates), str, work)

    assert stopped.is_set()

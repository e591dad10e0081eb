"""A background task never outlives its owner, and its failure is always reported."""

import asyncio
import threading

import pytest

from statemachine import Unavailable
from statemachine.runtime.concurrency import off_loop, race, running
from statemachine.testing.simulator.world import Loop, World


async def test_work_on_a_thread_is_waited_for_however_often_its_owner_is_cancelled():
    may_end = threading.Event()
    owner = asyncio.create_task(off_loop(may_end.wait))
    try:
        for _ in range(3):
            await asyncio.wait([owner], timeout=0.01)
            assert owner.cancel(), "it has ended before its work"
    finally:
        may_end.set()

    await asyncio.wait([owner])
    assert owner.cancelled()


def test_a_simulated_process_that_is_killed_takes_its_threads_work_along():
    loop, done = Loop(world := World()), []
    owner = loop.create_task(off_loop(done.append, "it"))
    loop.call(loop.dispatch)

    loop.kill()
    world.run(1)

    assert owner.cancelled() and not done


def collect_reports():
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context["exception"]))
    return errors


async def fail(error):
    raise error


async def test_a_fault_beside_a_block_is_reported_at_once_and_an_outage_is_not():
    reported, fault = collect_reports(), KeyError("a bug")

    async with running(fail(fault)) as first, running(fail(Unavailable())), running(fail(OSError())) as last:
        await asyncio.wait([first, last])
        assert reported == [fault]


async def test_a_fault_in_a_race_is_raised_and_not_also_reported():
    reported = collect_reports()

    with pytest.raises(KeyError):
        await race(fail(KeyError()), asyncio.Event().wait())

    assert reported == []

"""Work never outlives its owner."""

import asyncio
import threading

from statemachine.concurrency import off_loop
from statemachine.testing.world import Loop, World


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
    loop.dispatch()

    loop.kill()
    world.run(1)

    assert owner.cancelled() and not done

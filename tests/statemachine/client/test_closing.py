"""However a client is closed, it leaves nobody waiting and nothing running."""

import asyncio
import threading

import pytest

from statemachine.client.api.sessions import SessionRenewer
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import Connection
from statemachine.protocol.requests.store import Barrier
from statemachine.runtime.concurrency import running, stop
from tests.errors import raises_code
from tests.transports.links import soon
from transports.memory import MemoryLink


async def silent_link():
    return MemoryLink.pair()[0]


@pytest.mark.parametrize("roaming", [False, True])
@pytest.mark.parametrize("turns", range(4))
async def test_a_request_ends_in_whichever_turn_its_connection_is_closed(turns, roaming):
    connection = Connection(silent_link, roaming=roaming)
    async with running(connection.request(Barrier(), None)) as request:
        for _ in range(turns):
            await asyncio.sleep(0)

        await connection.close()

        with raises_code("client_closed"):
            await soon(request)


async def test_the_thread_that_renews_ends_although_the_wait_to_close_a_session_is_cut_short():
    """A cancellation does that. Before Python 3.11.3, so does the wait's own timeout, in a task that had one."""
    before, caller = set(threading.enumerate()), Caller(lambda: Connection(silent_link))
    renewer = SessionRenewer(caller)
    async with renewer.open_session(1, lambda *_: asyncio.sleep(0)):
        (thread,) = set(threading.enumerate()) - before
        closing = asyncio.create_task(renewer.close())
        await asyncio.wait([closing], timeout=0.1)

        await stop(closing)
        is_left = thread.is_alive()
    await caller.close()

    assert not is_left

"""`cluster.events`: the cluster's log of recent events, such as elections and failed jobs."""

import datetime
from collections.abc import AsyncGenerator

from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel.errors import Denied, Invalid
from statemachine.model import events
from statemachine.protocol.types import Event
from statemachine.runtime.concurrency import first_where


async def read(caller: Caller, follow: bool) -> AsyncGenerator[Event, None]:
    """Yield the stored events, oldest first. With `follow`, keep yielding new ones, through any outage."""

    async def read_page() -> list[events.EventRecord]:
        try:
            return await caller.read(events.page, after)
        except (Invalid, Denied):  # The gateway runs release 0.1.
            return await caller.read(events.page_without_users, after)

    after = 0
    page = await read_page()
    while page or follow:
        for each in page:
            time = datetime.datetime.fromtimestamp(each.at, datetime.UTC)
            yield Event(after := each.number, time, each.kind, each.subject, each.message, each.user)
        if follow:
            await _await_more(caller, after)
        page = await (retry(read_page) if follow else read_page())


async def _await_more(caller: Caller, after: int) -> None:
    """Wait until an event with a number above `after` has been recorded."""
    updates = caller.follow(events.counts, "")
    await first_where(updates, lambda rows: any(count.recorded > after for count in rows.values()))

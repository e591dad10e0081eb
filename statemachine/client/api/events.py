"""`cluster.events`: what changed, and why."""

import contextlib
import datetime
from collections.abc import AsyncGenerator
from functools import partial

from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.model import events
from statemachine.protocol.types import Event


async def read(caller: Caller, follow: bool) -> AsyncGenerator[Event, None]:
    page, after = await _page(caller, 0), 0
    while page or follow:
        for each in page:
            time = datetime.datetime.fromtimestamp(each.at, datetime.UTC)
            yield Event(after := each.number, time, each.kind, each.subject, each.message)
        if follow:
            await _await_more(caller, after)
        ask = partial(_page, caller, after)
        page = await (retry(ask) if follow else ask())


async def _page(caller: Caller, after: int) -> list[events.EventRecord]:
    return await caller.read(events.page, after)


async def _await_more(caller: Caller, after: int) -> None:
    async with contextlib.aclosing(caller.follow(events.counts, "")) as updates:
        async for rows in updates:
            if any(count.recorded > after for count in rows.values()):
                return

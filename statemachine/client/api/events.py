"""`cluster.events`: the cluster's log of recent events, such as elections and failed jobs."""

import datetime
import time
from collections.abc import AsyncGenerator
from typing import get_args

from statemachine.client.jobspec.quantities import parse_duration
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel.errors import Denied, Invalid
from statemachine.model import events
from statemachine.protocol.types import Event
from statemachine.runtime.concurrency import first_where

KINDS: tuple[str, ...] = get_args(events.Kind)


async def read(
    caller: Caller, follow: bool, since: datetime.datetime | float | str | None, kind: str | None, subject: str | None
) -> AsyncGenerator[Event, None]:
    """Yield the stored events that match, oldest first. With `follow`, keep yielding new ones, through any outage."""
    if kind is not None and kind not in KINDS:
        raise Invalid(f"{kind!r} is not a kind of event. The kinds are {', '.join(KINDS)}")
    earliest = 0 if since is None else _unix_time(since)

    async def read_page() -> list[events.EventRecord]:
        try:
            return await caller.read(events.page, after)
        except (Invalid, Denied):  # The gateway runs release 0.1.
            return await caller.read(events.page_without_users, after)

    after = 0
    page = await read_page()
    while page or follow:
        for each in page:
            after = each.number
            if each.at >= earliest and kind in (None, each.kind) and subject in (None, each.subject):
                at = datetime.datetime.fromtimestamp(each.at, datetime.UTC)
                yield Event(each.number, at, each.kind, each.subject, each.message, each.user, each.code or "unknown")
        if follow:
            await _await_more(caller, after)
        page = await (retry(read_page) if follow else read_page())


def _unix_time(since: datetime.datetime | float | str) -> float:
    """Return the time that `since` stands for: a time, or a duration before now. A time with no zone is in UTC."""
    try:
        if isinstance(since, str):
            is_date = since[4:5] == "-"
            since = datetime.datetime.fromisoformat(since) if is_date else parse_duration(since)
        if isinstance(since, datetime.datetime):
            return (since if since.tzinfo else since.replace(tzinfo=datetime.UTC)).timestamp()
        if since >= 0:
            return time.time() - since
    except (ValueError, TypeError, OverflowError):
        pass
    raise Invalid(f"`since` takes a duration such as 2h, or a time such as 2030-01-31T09:00:00Z, and not {since!r}")


async def _await_more(caller: Caller, after: int) -> None:
    """Wait until an event with a number above `after` has been recorded."""
    updates = caller.follow(events.counts, "")
    await first_where(updates, lambda rows: any(count.recorded > after for count in rows.values()))

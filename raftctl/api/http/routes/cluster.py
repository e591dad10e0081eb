"""The cluster as a whole: its health, its events, its leader, and who the caller is."""

import contextlib
from collections.abc import AsyncGenerator

import msgspec
from litestar import Response, Router, get, post
from litestar.params import FromQuery

import statemachine as sm
from raftctl.api.http import streams
from raftctl.api.http.access import Client, CurrentVisitor
from raftctl.api.http.parameters import DEFAULT_LIMIT, After, AnyRequest, Limit, numbers_in, page
from raftctl.api.http.streams import Follow, LastEventId, Message
from statemachine.model.events import Kind


class Transfer(msgspec.Struct, forbid_unknown_fields=True):
    """The manager that is to lead. Without one, any other manager is chosen."""

    node: str | None = None


class Leader(msgspec.Struct):
    leader: str


@get("/status")
async def get_status(cluster: Client) -> sm.Status:
    """Return the health of the node that answers. This needs no quorum."""
    return await cluster.status()


@get("/problems")
async def list_problems(cluster: Client) -> list[sm.Problem]:
    """Return what needs attention, the worst first."""
    return await cluster.problems()


@get("/whoami")
async def get_caller(visitor: CurrentVisitor) -> sm.UserInfo:
    """Return the caller's name, role and prefixes."""
    return visitor.user


@get("/events")
async def list_events(
    request: AnyRequest,
    cluster: Client,
    since: FromQuery[str | None] = None,
    kind: FromQuery[Kind | None] = None,
    subject: FromQuery[str | None] = None,
    after: After = "",
    limit: Limit = DEFAULT_LIMIT,
    follow: Follow = False,
    last_event_id: LastEventId = None,
) -> Response[list[sm.Event]]:
    """List the recent events, oldest first. A stream goes on with new ones, and its IDs are the events' numbers."""
    (last,), follow = numbers_in(last_event_id or after or "0", 1), streams.wants_events(request, follow)
    found = cluster.events(follow=follow, since=since, kind=kind, subject=subject)

    async def messages() -> AsyncGenerator[Message, None]:
        async with contextlib.aclosing(found):
            async for event in found:
                if event.number > last:
                    yield Message(event, id=str(event.number))

    if follow:
        return await streams.event_stream(messages())
    return await page(request, [each async for each in found if each.number > last], limit, lambda e: str(e.number))


@post("/leader/transfer", status_code=200)
async def transfer_leadership(cluster: Client, data: Transfer | None = None) -> Leader:
    """Move leadership to another manager."""
    return Leader(await cluster.transfer_leadership(data.node if data else None))


router = Router(
    "/", route_handlers=[get_status, list_problems, get_caller, list_events, transfer_leadership], tags=["cluster"]
)

"""The overview, which leads with what needs attention, and the list of events."""

import asyncio
from collections import Counter
from typing import get_args

from litestar import get
from litestar.params import FromQuery
from litestar.response import Redirect

import statemachine as sm
from raftctl.api.dashboard.formats import notable
from raftctl.api.dashboard.nodes import worst_first
from raftctl.api.dashboard.pages import ROWS, USAGE_REFRESH, Count, Html, Page, error_page, url
from raftctl.api.http.access import Client, CurrentVisitor
from raftctl.api.http.parameters import AnyRequest
from statemachine.client.api.problems import find_problems
from statemachine.model import events
from statemachine.model.overview import details

_NODES, _JOBS, _EVENTS, _PROBLEMS = 10, 8, 8, 200


@get("/")
async def overview(request: AnyRequest, visitor: CurrentVisitor, cluster: Client) -> Html:
    if visitor.has_prefixes:
        return Redirect(url("keys"))
    try:
        page = await Page.following(request, "jobs", "nodes", "events", refresh=USAGE_REFRESH)
    except sm.Unavailable as error:  # A node answers for its own health without a quorum.
        return error_page(request, error, (await cluster.options(timeout=3).status()).checks)
    status, nodes, jobs, latest = await asyncio.gather(
        cluster.status(),
        cluster.nodes.list(usage=True),
        cluster.jobs.list(newest_first=True),
        visitor.caller.read(details.latest_events, details.MAX_EVENTS),
    )
    problems = find_problems(status, nodes, jobs)
    active = [job for job in jobs if not job.state.is_final]
    return page.render(
        "overview.html",
        status=status,
        problems=problems[:_PROBLEMS],
        problem_count=len(problems),
        nodes=nodes,
        shown_nodes=worst_first(nodes)[:_NODES],
        job_counts=Counter(job.state.value for job in jobs),
        active=active[:_JOBS],
        active_count=len(active),
        events=notable(latest)[:_EVENTS],
    )


@get("/events")
async def event_list(
    request: AnyRequest,
    visitor: CurrentVisitor,
    kind: FromQuery[str] = "",
    subject: FromQuery[str] = "",
    before: Count = 0,
) -> Html:
    page = await Page.following(request, "events")
    found = await visitor.caller.read(details.latest_events, ROWS, before or None, kind or None, subject or None)
    kinds = get_args(events.Kind)
    return page.render(
        "events.html", events=found, has_more=len(found) == ROWS, kinds=kinds, kind=kind, subject=subject
    )


ROUTES = [overview, event_list]

"""The pages of nodes and of disks."""

import asyncio
from collections.abc import Iterable

from litestar import get
from litestar.params import FromPath, FromQuery

import statemachine as sm
from raftctl.api.dashboard.pages import USAGE_REFRESH, Count, Html, Page, Paged
from raftctl.api.http.access import Client, CurrentVisitor
from raftctl.api.http.parameters import AnyRequest
from statemachine.model.overview import details

_EVENTS = 10


def worst_first(nodes: Iterable[sm.NodeInfo]) -> list[sm.NodeInfo]:
    """Order nodes with those that are down or have a problem first, then the managers, and then by name."""

    def rank(node: sm.NodeInfo) -> tuple[object, ...]:
        is_well = node.state == "ready" and not (node.reason or node.gpu_problem)
        return node.state != "down", is_well, node.role != "manager", node.name

    return sorted(nodes, key=rank)


def _matches(node: sm.NodeInfo, text: str) -> bool:
    words = node.name, node.role, node.state, *(f"{key}={value}" for key, value in node.labels.items())
    return any(text.casefold() in word.casefold() for word in words)


@get("/nodes")
async def node_list(request: AnyRequest, cluster: Client, q: FromQuery[str] = "", page: Count = 1) -> Html:
    view = await Page.following(request, "nodes", "events", refresh=USAGE_REFRESH)
    found = worst_first(node for node in await cluster.nodes.list(usage=True) if _matches(node, q))
    return view.render("nodes.html", nodes=Paged(found, page), q=q)


@get("/nodes/{name:str}")
async def node_page(request: AnyRequest, visitor: CurrentVisitor, cluster: Client, name: FromPath[str]) -> Html:
    page = await Page.following(request, "nodes", "jobs", "events", refresh=USAGE_REFRESH)
    node = await cluster.nodes.inspect(name)
    measured, tasks, events = await asyncio.gather(
        cluster.nodes.list(usage=True),
        visitor.caller.read(details.tasks_on, node.id),
        visitor.caller.read(details.latest_events, _EVENTS, None, None, node.name),
    )
    node = next((each for each in measured if each.id == node.id), node)
    return page.render("node.html", node=node, tasks=tasks, events=events)


@get("/disks")
async def disk_list(request: AnyRequest, cluster: Client, page: Count = 1) -> Html:
    view = await Page.following(request, "disks", "nodes")
    return view.render("disks.html", disks=Paged(await cluster.disks.list(), page))


ROUTES = [node_list, node_page, disk_list]

"""`/v1/nodes`."""

from typing import Literal

import msgspec
from litestar import Response, Router, delete, get, patch, post
from litestar.params import FromPath, FromQuery

import statemachine as sm
from raftctl.api.http.access import Client
from raftctl.api.http.documents import Duration, Removed, seconds
from raftctl.api.http.idempotency import UNKEYED
from raftctl.api.http.parameters import DEFAULT_LIMIT, After, AnyRequest, Limit, page
from statemachine.client.api.nodes import DRAIN_DEADLINE


class Drain(msgspec.Struct, forbid_unknown_fields=True):
    """How to drain a node. With `wait`, the response comes once the node has no task left."""

    deadline: Duration = DRAIN_DEADLINE
    move_disks: bool = False
    wait: bool = False


class Promotion(msgspec.Struct, forbid_unknown_fields=True):
    force: bool = False


class Invitation(msgspec.Struct, forbid_unknown_fields=True):
    role: Literal["manager", "runner"] = "manager"
    ttl: Duration = 3600
    uses: int = 1


@get("/nodes")
async def list_nodes(
    request: AnyRequest,
    cluster: Client,
    usage: FromQuery[bool] = False,
    after: After = "",
    limit: Limit = DEFAULT_LIMIT,
) -> Response[list[sm.NodeInfo]]:
    """List the nodes by name. With `usage`, each that answers has its measured use of CPU, memory and GPUs."""
    found = await cluster.nodes.list(usage=usage)
    return await page(request, (node for node in found if node.name > after), limit, lambda node: node.name)


@get("/nodes/{node:str}")
async def get_node(cluster: Client, node: FromPath[str]) -> sm.NodeInfo:
    """Return a node, given its name or a unique prefix of its ID."""
    return await cluster.nodes.inspect(node)


@delete("/nodes/{node:str}", status_code=200)
async def remove_node(cluster: Client, node: FromPath[str], force: FromQuery[bool] = False) -> Removed:
    """Remove a node permanently. `force` gives up its local disks."""
    return Removed(await cluster.nodes.remove(node, force=force))


@post("/nodes/{node:str}/cordon", status_code=200)
async def cordon_node(cluster: Client, node: FromPath[str]) -> sm.NodeInfo:
    """Stop placing tasks on a node."""
    return await cluster.nodes.cordon(node)


@post("/nodes/{node:str}/uncordon", status_code=200)
async def uncordon_node(cluster: Client, node: FromPath[str]) -> sm.NodeInfo:
    """Place tasks on a node again, and end any drain of it."""
    return await cluster.nodes.uncordon(node)


@post("/nodes/{node:str}/drain", status_code=200)
async def drain_node(cluster: Client, node: FromPath[str], data: Drain | None = None) -> sm.NodeInfo:
    """Cordon a node, and move its tasks away."""
    data = data or Drain()
    found = await cluster.nodes.drain(node, deadline=seconds(data.deadline), move_disks=data.move_disks)
    return await cluster.nodes.wait_drained(node) if data.wait else found


@patch("/nodes/{node:str}/labels")
async def label_node(cluster: Client, node: FromPath[str], data: dict[str, str | None]) -> sm.NodeInfo:
    """Set some of a node's labels. Null removes one."""
    return await cluster.nodes.label(node, data)


@post("/nodes/{node:str}/promote", status_code=200)
async def promote_node(cluster: Client, node: FromPath[str], data: Promotion | None = None) -> sm.NodeInfo:
    """Make a runner a manager."""
    return await cluster.nodes.promote(node, force=bool(data and data.force))


@post("/nodes/{node:str}/demote", status_code=200)
async def demote_node(cluster: Client, node: FromPath[str]) -> sm.NodeInfo:
    """Make a manager a runner."""
    return await cluster.nodes.demote(node)


@post("/invites", status_code=200, opt={UNKEYED: True})
async def invite(cluster: Client, data: Invitation | None = None) -> sm.Invite:
    """Create a join code. The cluster keeps only its hash, so a repeated request makes another."""
    data = data or Invitation()
    return await cluster.nodes.invite(role=data.role, ttl=seconds(data.ttl), uses=data.uses)


router = Router(
    "/",
    route_handlers=[
        *(list_nodes, get_node, remove_node, cordon_node, uncordon_node),
        *(drain_node, label_node, promote_node, demote_node, invite),
    ],
    tags=["nodes"],
)

"""The dashboard's routes, which the HTTP app mounts at `/`."""

from litestar import get
from litestar.types import ControllerRouterHandler

from statemachine import AsyncCluster, Status


@get("/")
async def overview(cluster: AsyncCluster) -> Status:
    return await cluster.status()


ROUTES: list[ControllerRouterHandler] = [overview]

"""Puts the API, the login pages and the dashboard together as one ASGI app."""

from litestar import Litestar, Router
from litestar.di import Provide
from litestar.types import ASGIApp, Scope

from raftctl.api.dashboard.routes import ROUTES
from raftctl.api.http import errors, login
from raftctl.api.http.access import Logins, Visitor, visitor_of
from raftctl.api.http.guard import MAX_BODY, Guard
from statemachine import AsyncCluster


async def _visitor(scope: Scope) -> Visitor:
    return visitor_of(scope)


async def _cluster(scope: Scope) -> AsyncCluster:
    return visitor_of(scope).cluster


def create_app(logins: Logins) -> ASGIApp:
    """Return the app. A handler gets the caller as its parameter `visitor`, and the caller's client as `cluster`."""
    app = Litestar(
        [login.router(logins), Router("/", route_handlers=ROUTES, include_in_schema=False)],
        dependencies={"visitor": Provide(_visitor), "cluster": Provide(_cluster)},
        exception_handlers={Exception: errors.respond},
        request_max_body_size=MAX_BODY,
        openapi_config=None,
        logging_config=None,
        debug=False,
        pdb_on_exception=False,
    )
    return Guard(app, logins)

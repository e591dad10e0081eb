"""Puts the API, the login pages and the dashboard together as one ASGI app."""

import functools

from litestar import Litestar, Router, get
from litestar.types import ASGIApp

from raftctl.api.dashboard.routes import ROUTES
from raftctl.api.http import errors, idempotency, login, openapi, parameters
from raftctl.api.http.access import DEPENDENCIES, Logins
from raftctl.api.http.guard import MAX_BODY, Guard
from raftctl.api.http.routes import cluster, disks, jobs, kv, locks, nodes, tasks


def create_app(logins: Logins) -> ASGIApp:
    """Return the app. A handler gets the caller as its parameter `visitor`, and the caller's client as `cluster`."""

    @get("/openapi.json", include_in_schema=False, media_type="application/json")
    async def get_document() -> bytes:
        return document()

    api = Router(
        "/v1",
        route_handlers=[get_document, *(each.router for each in (cluster, nodes, jobs, tasks, kv, locks, disks))],
        before_request=parameters.refuse_unknown,
        middleware=[idempotency.middleware],
    )
    app = Litestar(
        [api, login.router(logins), Router("/", route_handlers=ROUTES, include_in_schema=False)],
        dependencies=DEPENDENCIES,
        exception_handlers={Exception: errors.respond},
        request_max_body_size=MAX_BODY,
        openapi_config=None,
        logging_config=None,
        debug=False,
        pdb_on_exception=False,
    )
    document = functools.cache(lambda: openapi.document(api))
    return Guard(app, logins)

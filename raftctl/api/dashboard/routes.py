"""All of the dashboard's routes, which the HTTP app mounts at its root."""

from pathlib import Path

from litestar import Router
from litestar.exceptions import HTTPException
from litestar.static_files import create_static_files_router
from litestar.types import ControllerRouterHandler

import statemachine as sm
from raftctl.api.dashboard import actions, jobs, keys, nodes, overview, pages, tasks

ROUTES: list[ControllerRouterHandler] = [
    Router(
        "/",
        route_handlers=[route for module in (overview, jobs, tasks, nodes, keys, actions) for route in module.ROUTES],
        exception_handlers={sm.Error: pages.error_page, HTTPException: pages.error_page},
    ),
    pages.changes,
    create_static_files_router("/static", [Path(__file__).with_name("static")]),
]

"""The random first segment of a browser's URLs, to which its cookie is confined.

Browsers send a host's cookies to all of its ports, including a port that a task has published. But they send a cookie
only under its path, and a service on another port cannot learn this one.
"""

import re
import secrets
from contextvars import ContextVar

from litestar.types import HTTPScope

_SEGMENT = re.compile(rb"/~[\w-]{22}(?=/)")

current: ContextVar[str] = ContextVar("login_path", default="")
"""The segment with which the request in progress began, if any. Each link in its response must begin with it too."""


def new() -> str:
    return f"/~{secrets.token_urlsafe(16)}"


def take_from(scope: HTTPScope) -> None:
    """Move the segment from a request's path to `current`, so that the request is routed without it."""
    segment = found[0].decode() if (found := _SEGMENT.match(scope["raw_path"])) else ""
    scope["path"], scope["raw_path"] = scope["path"][len(segment) :], scope["raw_path"][len(segment) :]
    current.set(segment)

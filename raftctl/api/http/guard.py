"""What every request passes before it is routed: the checks of Host and Origin, the login, and the limits.

A browser sends its cookie or its client certificate with any request that any page makes, so a request from another
origin is refused. A page can also reach loopback under its own site's name, by having that name resolve to it, and is
then given away by the Host header.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from http import HTTPStatus
from typing import Any, cast
from urllib.parse import quote, urlsplit

import msgspec
from litestar.connection import ASGIConnection
from litestar.types import ASGIApp, HTTPScope, Message, Receive, Scope, Send

import statemachine as sm
from raftctl.api.http import errors, login_path
from raftctl.api.http.access import Logins, Visitor
from raftctl.api.http.server import Connection
from statemachine.model.cluster import users
from statemachine.runtime.concurrency import race
from transports.link import Identity

MAX_BODY = 8 * 2**20
MAX_OPEN_REQUESTS = 256
"""The limit on one visitor's requests and streams at one time."""
_MAX_PUBLIC_BODY = 16 * 2**10
_MAX_ALL_BODIES = 128 * 2**20
_TRANSFER_TIMEOUT = 60.0
_PUBLIC_PATHS = ("/login", "/logout", "/v1/openapi.json")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'none'"
)
_DEFAULT_HEADERS = {
    b"content-security-policy": _POLICY.encode(),
    b"x-content-type-options": b"nosniff",
    b"referrer-policy": b"same-origin",
    b"cross-origin-resource-policy": b"same-origin",
    b"cross-origin-opener-policy": b"same-origin",
    b"cache-control": b"no-store",
}


class Guard:
    """An ASGI app that passes the requests that it admits to `app`, with the visitor and the body in their state."""

    def __init__(self, app: ASGIApp, logins: Logins) -> None:
        self._app, self._logins = app, logins
        self._body_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: Connection = scope["state"]["connection"]

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                given = list(message.get("headers", ()))
                names = {name.lower() for name, _ in given}
                message["headers"] = given + [pair for pair in _DEFAULT_HEADERS.items() if pair[0] not in names]
            stalled = asyncio.get_running_loop().call_later(_TRANSFER_TIMEOUT, connection.close)
            try:
                await send(message)
            finally:
                stalled.cancel()

        with connection.in_use():
            await race(self._answer(cast(HTTPScope, scope), receive, send_guarded), connection.lost.wait())

    async def _answer(self, scope: HTTPScope, receive: Receive, send: Send) -> None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        login_path.take_from(scope)
        is_public = scope["path"] in _PUBLIC_PATHS or scope["path"].startswith("/static/")
        async with contextlib.AsyncExitStack() as held:
            try:
                self._check_source(scope, headers)
                if not is_public:
                    scope["state"]["visitor"] = await held.enter_async_context(self._admitted(scope, headers))
                limit = _MAX_PUBLIC_BODY if is_public else MAX_BODY
                length = limit if "transfer-encoding" in headers else int(headers.get("content-length", 0))
                held.enter_context(self._room_for(length, limit))
                scope["state"]["body"] = body = await _read_body(receive, limit)
            except sm.Error as error:
                await _refuse(scope, headers, send, error)
                return
            unread: list[Any] = [{"type": "http.request", "body": body, "more_body": False}]

            async def receive_again() -> Any:
                return unread.pop() if unread else await receive()

            await self._app(scope, receive_again, send)

    def _check_source(self, scope: HTTPScope, headers: dict[str, str]) -> None:
        authority, host = headers.get("host", "").lower(), None
        with contextlib.suppress(ValueError):
            host = None if "@" in authority else urlsplit("//" + authority).hostname
        if not host or not self._logins.serves_host(host):
            raise sm.Denied("the Host header does not name this server", code="wrong_host")
        own_origin = f"{scope['scheme']}://{authority}"
        is_followed_link = scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"
        is_cross_site = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_followed_link
        if is_cross_site or headers.get("origin", own_origin).lower() != own_origin:
            raise sm.Denied("requests from the pages of another origin are refused", code="wrong_origin")

    @contextlib.asynccontextmanager
    async def _admitted(self, scope: HTTPScope, headers: dict[str, str]) -> AsyncIterator[Visitor]:
        connection: Connection = scope["state"]["connection"]
        async with self._logins.visit(self._subject(scope, headers)) as visitor:
            if visitor.open_requests >= MAX_OPEN_REQUESTS:
                raise sm.Error(f"a caller may have {MAX_OPEN_REQUESTS} requests open at once", code="too_many_requests")
            if not connection.admit():
                raise sm.Error("this server has too many connections", code="too_many_requests")
            visitor.open_requests += 1
            try:
                yield visitor
            finally:
                visitor.open_requests -= 1

    def _subject(self, scope: HTTPScope, headers: dict[str, str]) -> str | Identity:
        logins, certified = self._logins, scope["state"]["connection"].certified
        if logins.takes_user_tokens and "authorization" in headers:
            scheme, _, token = headers["authorization"].partition(" ")
            if scheme.lower() != "bearer" or not (subject := logins.subject_of(token.strip())):
                raise sm.Denied("the Authorization header must be `Bearer TOKEN`", code="token_invalid")
            return subject
        if subject := logins.cookies.subject_of(ASGIConnection(scope).cookies, login_path.current.get()):
            return subject
        if certified and certified.role == users.USER:
            return cast(Identity, certified)
        advice = "Send `Authorization: Bearer TOKEN`, with a token from `raftctl user token NAME`."
        if not logins.takes_user_tokens:
            advice = "Open the URL that `raftctl ui` printed."
        raise sm.Denied(f"this request needs a login.\n{advice}", code="login_required")

    @contextlib.contextmanager
    def _room_for(self, length: int, limit: int) -> Iterator[None]:
        """Count a body against the memory that all bodies share, until its request has been answered."""
        if length > limit:
            raise _too_large(limit)
        if length > _MAX_PUBLIC_BODY and self._body_bytes + length > _MAX_ALL_BODIES:
            raise sm.Error("too many large requests are being received at once", code="too_many_requests")
        self._body_bytes += length
        try:
            yield
        finally:
            self._body_bytes -= length


def _too_large(limit: int) -> sm.TooLarge:
    return sm.TooLarge(f"the request's body is over the limit of {limit} bytes")


async def _read_body(receive: Receive, limit: int) -> bytes:
    body = bytearray()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_TRANSFER_TIMEOUT):
            while (message := await receive())["type"] == "http.request":
                body += message["body"]
                if len(body) > limit:
                    raise _too_large(limit)
                if not message["more_body"]:
                    return bytes(body)
    raise sm.Invalid(f"the request's body did not arrive within {_TRANSFER_TIMEOUT:g}s", code="body_timeout")


async def _refuse(scope: HTTPScope, headers: dict[str, str], send: Send, error: sm.Error) -> None:
    """Send an error, or send a browser that wants a page and has not logged in to the login page."""
    status, body = errors.status_of(error), msgspec.json.encode(errors.describe(error))
    extra = errors.headers_for(status) | {"content-type": "application/json"}
    wants_page = "text/html" in headers.get("accept", "") and not scope["path"].startswith("/v1/")
    if status == HTTPStatus.UNAUTHORIZED and scope["method"] == "GET" and wants_page:
        target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        location = f"{login_path.current.get()}/login?next={quote(target, safe='')}"
        status, body, extra = HTTPStatus.SEE_OTHER, b"", {"location": location}
    encoded = [(name.encode(), value.encode()) for name, value in (extra | {"content-length": str(len(body))}).items()]
    await send({"type": "http.response.start", "status": int(status), "headers": encoded})
    await send({"type": "http.response.body", "body": body, "more_body": False})

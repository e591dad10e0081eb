"""A few pages over plain HTTP. Sockets are served on threads, so that a slow reader never holds up the loop."""

import asyncio
import concurrent.futures
import contextlib
import socket
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

MAX_VISITORS = 16
"""One more hangs up on the oldest."""
_TIMEOUT = 5.0


class Page(NamedTuple):
    status: HTTPStatus
    content_type: str
    body: bytes


Pages = Mapping[str, Callable[[], Coroutine[Any, Any, Page]]]


@contextlib.contextmanager
def serving(listener: socket.socket, pages: Pages, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Each page is made on `loop`."""
    server = _Server(listener, pages, loop)
    loop.add_reader(listener, server.handle_request)
    try:
        yield
    finally:
        loop.remove_reader(listener)


class _Server(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, pages: Pages, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(("", 0), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.pages, self.loop = listener, pages, loop
        listener.setblocking(False)
        self._visitors: dict[socket.socket, None] = {}
        self._making: dict[str, concurrent.futures.Future[Page]] = {}
        self._guard = threading.Lock()

    def page(self, path: str) -> Page:
        """Visitors share a page that is being made, so a crowd of them gives the loop no more work than one."""
        with self._guard:
            if (made := self._making.get(path)) is None or made.done():
                made = self._making[path] = asyncio.run_coroutine_threadsafe(self.pages[path](), self.loop)
        return made.result(_TIMEOUT)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        with self._guard:
            if len(self._visitors) >= MAX_VISITORS:
                del self._visitors[oldest := next(iter(self._visitors))]
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
            self._visitors[request] = None
        return True

    def shutdown_request(self, request: Any) -> None:
        with self._guard:
            self._visitors.pop(request, None)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A visitor that hangs up, or is too slow, is no news."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _TIMEOUT

    def do_GET(self) -> None:
        self.wfile.write(self._begin().body)

    def do_HEAD(self) -> None:
        self._begin()

    def version_string(self) -> str:
        return "raftctl"

    def log_message(self, *_: object) -> None:
        """Scrapes would drown the log."""

    def _begin(self) -> Page:
        page = Page(HTTPStatus.NOT_FOUND, "text/plain", f"Try {' or '.join(self.server.pages)}.\n".encode())
        if (path := self.path.partition("?")[0]) in self.server.pages:
            page = self.server.page(path)
        self.send_response(page.status)
        self.send_header("Content-Type", page.content_type)
        self.send_header("Content-Length", str(len(page.body)))
        self.end_headers()
        return page

"""A small read-only HTTP server. Connections are served on threads, so a slow client never blocks the event loop."""

import asyncio
import concurrent.futures
import contextlib
import socket
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

MAX_CONNECTIONS = 16
"""The limit on open connections. A connection over the limit closes the oldest one."""
_TIMEOUT = 5.0


class Page(NamedTuple):
    """An HTTP response."""

    status: HTTPStatus
    content_type: str
    body: bytes


Pages = Mapping[str, Callable[[], Coroutine[Any, Any, Page]]]
"""A map from each URL path that is served to the coroutine function that renders its page."""


@contextlib.contextmanager
def serving(listener: socket.socket, pages: Pages, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Serve `pages` on `listener` for the duration of the `with` block. Each page is rendered on `loop`."""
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
        self._connections: dict[socket.socket, None] = {}
        self._rendering: dict[str, concurrent.futures.Future[Page]] = {}
        self._lock = threading.Lock()

    def page(self, path: str) -> Page:
        """Render the page at `path`. Concurrent requests share one rendering, to spare the event loop."""
        with self._lock:
            if (future := self._rendering.get(path)) is None or future.done():
                future = self._rendering[path] = asyncio.run_coroutine_threadsafe(self.pages[path](), self.loop)
        return future.result(_TIMEOUT)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        with self._lock:
            if len(self._connections) >= MAX_CONNECTIONS:
                del self._connections[oldest := next(iter(self._connections))]
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
            self._connections[request] = None
        return True

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._connections.pop(request, None)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignore a failed request, such as one whose client disconnected or timed out."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _TIMEOUT

    def do_GET(self) -> None:
        self.wfile.write(self._send_headers().body)

    def do_HEAD(self) -> None:
        self._send_headers()

    def version_string(self) -> str:
        return "raftctl"

    def log_message(self, *_: object) -> None:
        """Log nothing, because a line for each scrape would flood the daemon's log."""

    def _send_headers(self) -> Page:
        page = Page(HTTPStatus.NOT_FOUND, "text/plain", f"Try {' or '.join(self.server.pages)}.\n".encode())
        if (path := self.path.partition("?")[0]) in self.server.pages:
            page = self.server.page(path)
        self.send_response(page.status)
        self.send_header("Content-Type", page.content_type)
        self.send_header("Content-Length", str(len(page.body)))
        self.end_headers()
        return page

"""The front end's process. The daemon starts it with a listening socket, and it ends when its stdin is closed.

Its arguments are the socket's descriptor, the path of the manager's own socket, and the URL that clients are given. It
prints a line once it serves. What it writes to stderr goes to the daemon's log.
"""

import asyncio
import contextlib
import os
import signal
import socket
import ssl
import sys
import time
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

from raftctl.api.etcd import grpc, json_gateway
from raftctl.api.etcd.backend import Backend
from raftctl.api.etcd.transport import connection
from raftctl.api.etcd.transport.exchange import Exchange
from raftctl.daemon import event_loop
from statemachine.client.rpc.connection import retry
from statemachine.protocol.requests.front_ends import CertifyFrontEnd
from statemachine.runtime.concurrency import race
from transports import certificates, interfaces, tls
from transports.address import is_loopback

_RENEWAL_INTERVAL = 30 * 86400.0


class FrontEnd:
    """Serves etcd's API on one socket, for one manager."""

    def __init__(self, listener: socket.socket, manager: Path, url: str) -> None:
        self._listener, self._url = listener, urlsplit(url)
        self._backend = Backend(manager, needs_login=self._url.scheme == "https")
        self._context: ssl.SSLContext | None = None

    async def run(self) -> None:
        await race(self._backend.run(), self._serve())

    async def _serve(self) -> None:
        backend = self._backend
        await backend.changed.until(lambda: backend.state.cluster)
        serial = backend.state.trust_serial
        if backend.needs_login:
            await self._get_certificate()
        print(flush=True)
        await race(connection.serve(self._listener, lambda: self._context, self._answer), self._renew(serial))

    async def _renew(self, serial: int) -> None:
        """Get a new certificate whenever the cluster's trust document changes, and long before the old one expires."""
        backend = self._backend
        while True:
            due = time.time() + _RENEWAL_INTERVAL
            await backend.changed.until(
                lambda: backend.needs_login and (backend.state.trust_serial != serial or time.time() > due)  # noqa: B023
            )
            serial = backend.state.trust_serial
            await self._get_certificate()

    async def _get_certificate(self) -> None:
        """Have the manager certify a new key for this port. The node's own key never leaves the daemon."""
        key = certificates.new_key()
        hosts = self._url.hostname, "localhost", "127.0.0.1", "::1", interfaces.machine_name()
        named = tuple(dict.fromkeys(filter(None, (*hosts, *interfaces.machine_hosts()))))
        request = CertifyFrontEnd(certificates.public_key(key), named)
        certificate, authorities = await retry(lambda: self._backend.owner.request(request))
        context = tls.server_context(authorities, (certificate, key))
        context.minimum_version = ssl.TLSVersion.TLSv1_2  # The clients of etcd 3.4 offer nothing later.
        context.set_alpn_protocols(connection.ALPN)
        self._context = context

    async def _answer(self, exchange: Exchange) -> None:
        if self._may_be_from_a_page(exchange):
            await json_gateway.refuse(exchange, HTTPStatus.FORBIDDEN, "requests that a web page could send are refused")
        elif grpc.is_grpc(exchange):
            await grpc.answer(self._backend, exchange)
        else:
            await json_gateway.answer(self._backend, exchange)

    def _may_be_from_a_page(self, exchange: Exchange) -> bool:
        """Return whether a browser may have sent a request for a page, with the access of whoever is browsing.

        A browser names the page's origin in each POST. A page can also reach loopback under its own site's name, by
        having that name resolve to it, and is then given away by the Host header. No browser speaks HTTP/2 without TLS.
        """
        headers = exchange.headers
        if b"origin" in headers or headers.get(b"sec-fetch-site", b"none") != b"none":
            return True
        if self._backend.needs_login or b"host" not in headers:
            return False
        with contextlib.suppress(ValueError):
            return not is_loopback(urlsplit("//" + headers[b"host"].decode()).hostname or "")
        return True


async def _main(descriptor: str, manager: str, url: str) -> None:
    asyncio.get_running_loop().add_reader(sys.stdin, os._exit, 0)
    await FrontEnd(socket.socket(fileno=int(descriptor)), Path(manager), url).run()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    event_loop.run(_main(*sys.argv[1:]))

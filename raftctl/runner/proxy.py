"""The TCP proxy for published ports, which runs as a separate process.

Its stdin is a socket to its daemon. It reads routes from that as lines of JSON, and answers with the ports that it
can't bind. A connection stays with one task for as long as it lasts. When the daemon exits, the proxy stops accepting,
and gives the open connections some time to end.

This module's path, its command line and the messages on its stdin must not change. After `pip install --upgrade`, a
daemon of an earlier release that is still running starts the proxy by this name.
"""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from itertools import count

import msgspec

from transports.address import Address, ListenAddress, as_ip
from transports.listening import accept, bind

Routes = dict[int, list[Address]]
BindErrors = dict[int, str]

MAX_CONNECTIONS = 10_000
"""The most connections that are proxied at once. Further connections wait in the kernel's accept queue."""
_CHUNK = 2**16
_CONNECT_TIMEOUT = 1.0
_BACKEND_TIMEOUT, _BACKEND_POLL = 3.0, 0.1
"""The wait for a task that accepts a connection: `_BACKEND_TIMEOUT` seconds in all, `_BACKEND_POLL` between tries."""
_FAILURE_COOLDOWN = 5.0
_REBIND_PAUSE = 1.0
_DRAIN_TIMEOUT = 30.0
_NICENESS = 5


class Proxy:
    """Listens on each published port, and forwards its connections to the healthy tasks in turn."""

    def __init__(self, host: str) -> None:
        self._host, self._loop = host, asyncio.get_running_loop()
        self._routes: Routes = {}
        self._acceptors: dict[int, asyncio.Task[None]] = {}
        self._connections: set[asyncio.Task[None]] = set()
        self._connection_slots = asyncio.Semaphore(MAX_CONNECTIONS)
        self._failed_at: dict[Address, float] = {}

    async def serve(self, daemon: socket.socket) -> None:
        """Apply the daemon's routes until it disconnects, and then wait for the open connections to end."""
        reader, writer = await asyncio.open_connection(sock=daemon, limit=2**26)
        reported: BindErrors | None = None
        with contextlib.suppress(ConnectionError):
            while not reader.at_eof():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_REBIND_PAUSE if reported else None):
                        line = await reader.readline()
                    if line.endswith(b"\n"):
                        self._routes = msgspec.json.decode(line, type=Routes)
                if reported != (reported := self._listen()):
                    writer.write(msgspec.json.encode(reported) + b"\n")
        for acceptor in self._acceptors.values():
            acceptor.cancel()
        if self._connections:
            await asyncio.wait(self._connections, timeout=_DRAIN_TIMEOUT)

    def _listen(self) -> BindErrors:
        """Open and close listeners to match the routes, and return the error for each port that can't be bound."""
        for port in self._acceptors.keys() - self._routes.keys():
            self._acceptors.pop(port).cancel()
        listed = {address for backends in self._routes.values() for address in backends}
        self._failed_at = {address: at for address, at in self._failed_at.items() if address in listed}
        errors = {}
        for port in self._routes.keys() - self._acceptors.keys():
            try:
                listener = bind(ListenAddress(self._host, port))
            except OSError as error:
                errors[port] = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
            else:
                self._acceptors[port] = asyncio.create_task(self._accept(listener, port))
        return errors

    async def _accept(self, listener: socket.socket, port: int) -> None:
        round_robin = count()
        with listener:
            while True:
                async with self._connection_slots:
                    pass
                task = asyncio.create_task(self._forward(await accept(listener), port, round_robin))
                self._connections.add(task)
                task.add_done_callback(self._connections.discard)

    async def _forward(self, client: socket.socket, port: int, round_robin: Iterator[int]) -> None:
        async with self._connection_slots:
            with client, contextlib.suppress(OSError), await self._connect(port, round_robin) as backend:
                for end in (client, backend):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                await asyncio.gather(self._pump(client, backend), self._pump(backend, client))

    async def _connect(self, port: int, round_robin: Iterator[int]) -> socket.socket:
        """Connect to the next task that accepts, trying those that failed recently last.

        Nothing has been sent yet, so trying another task is safe.
        """
        deadline = self._loop.time() + _BACKEND_TIMEOUT
        while self._loop.time() < deadline:
            backends, recently = self._routes.get(port, []), self._loop.time() - _FAILURE_COOLDOWN
            first = next(round_robin) % max(1, len(backends))
            in_turn = backends[first:] + backends[:first]
            for address in sorted(in_turn, key=lambda each: self._failed_at.get(each, recently) > recently):
                try:
                    async with asyncio.timeout(_CONNECT_TIMEOUT):
                        return await self._dial(address)
                except OSError:
                    self._failed_at[address] = self._loop.time()
            await asyncio.sleep(_BACKEND_POLL)
        raise ConnectionRefusedError

    async def _dial(self, address: Address) -> socket.socket:
        if as_ip(address.host):
            found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
        else:
            found = await self._loop.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        for family, kind, _, _, target in found:
            with contextlib.suppress(ConnectionError), contextlib.ExitStack() as on_error:
                backend = on_error.enter_context(socket.socket(family, kind))
                backend.setblocking(False)
                await self._loop.sock_connect(backend, target)
                on_error.pop_all()
                return backend
        raise ConnectionRefusedError

    async def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        """Copy one direction of a connection. An end of file is forwarded as a half-close, and an error ends both."""
        try:
            while data := await self._loop.sock_recv(source, _CHUNK):
                await self._loop.sock_sendall(sink, data)
                await asyncio.sleep(0)  # Sockets that are always ready would starve the others.
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            for end in (source, sink):
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)


async def _main(host: str) -> None:
    await Proxy(host).serve(socket.socket(fileno=sys.stdin.fileno()))


if __name__ == "__main__":
    os.nice(_NICENESS)
    asyncio.run(_main(sys.argv[1]))

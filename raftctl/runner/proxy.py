"""The proxy for published ports. It reads its routes from its daemon, and answers with the ports that it can't bind.

A connection stays with its task for as long as it lasts. When the daemon goes, it accepts no more, and those that are
open get some time to end.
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
"""Further ones wait in the kernel's queue."""
_CHUNK = 2**16
_CONNECT_TIMEOUT = 1.0
_BACKEND_TIMEOUT, _BACKEND_POLL = 3.0, 0.1
"""How long a connection waits for a task that accepts it."""
_SHUNNED_FOR = 5.0
_REBIND_PAUSE = 1.0
_LAST_CALL = 30.0
_NICENESS = 5


class Proxy:
    def __init__(self, host: str) -> None:
        self._host, self._loop = host, asyncio.get_running_loop()
        self._routes: Routes = {}
        self._acceptors: dict[int, asyncio.Task[None]] = {}
        self._connections: set[asyncio.Task[None]] = set()
        self._room = asyncio.Semaphore(MAX_CONNECTIONS)
        self._failed_at: dict[Address, float] = {}

    async def serve(self, daemon: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=daemon, limit=2**26)
        told: BindErrors | None = None
        with contextlib.suppress(ConnectionError):
            while not reader.at_eof():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_REBIND_PAUSE if told else None):
                        line = await reader.readline()
                    if line.endswith(b"\n"):
                        self._routes = msgspec.json.decode(line, type=Routes)
                if told != (told := self._listen()):
                    writer.write(msgspec.json.encode(told) + b"\n")
        for acceptor in self._acceptors.values():
            acceptor.cancel()
        if self._connections:
            await asyncio.wait(self._connections, timeout=_LAST_CALL)

    def _listen(self) -> BindErrors:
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
        turns = count()
        with listener:
            while True:
                async with self._room:
                    pass
                task = asyncio.create_task(self._carry(await accept(listener), port, turns))
                self._connections.add(task)
                task.add_done_callback(self._connections.discard)

    async def _carry(self, client: socket.socket, port: int, turns: Iterator[int]) -> None:
        async with self._room:
            with client, contextlib.suppress(OSError), await self._connect(port, turns) as backend:
                for end in (client, backend):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                await asyncio.gather(self._pump(client, backend), self._pump(backend, client))

    async def _connect(self, port: int, turns: Iterator[int]) -> socket.socket:
        """Nothing has been sent yet, so a task that does not accept costs the client only time."""
        deadline = self._loop.time() + _BACKEND_TIMEOUT
        while self._loop.time() < deadline:
            backends, recently = self._routes.get(port, []), self._loop.time() - _SHUNNED_FOR
            first = next(turns) % max(1, len(backends))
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
        """The end of one direction is passed on as that. An error ends both."""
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

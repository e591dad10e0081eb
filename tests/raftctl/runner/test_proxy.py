"""The proxy in this process, between real sockets."""

import asyncio
import contextlib
import socket

import msgspec
import psutil
import pytest

from raftctl.runner import ingress, proxy
from raftctl.runner.supervisor import ports
from statemachine.runtime.concurrency import running
from tests.system.processes import eventually
from transports.address import Address

HOST = "127.0.0.1"


class Rig:
    def __init__(self, stack, reader, writer):
        self._stack, self._reader, self.daemon = stack, reader, writer
        self.port, hold = ports.reserve()
        stack.enter_context(hold)

    async def backend(self, name):
        """Start a server that sends its name and, once the client has finished, the number of bytes received."""

        async def serve(reader, writer):
            with contextlib.closing(writer):
                writer.write(name + b"\n")
                writer.write(b"%d" % len(await reader.read()))

        server = await asyncio.start_server(serve, HOST, 0)
        self._stack.callback(server.close)
        return Address(HOST, server.sockets[0].getsockname()[1])

    def nobody(self):
        bound = self._stack.enter_context(socket.socket())
        bound.bind((HOST, 0))
        return Address(HOST, bound.getsockname()[1])

    def route(self, *backends, also=()):
        self.daemon.write(msgspec.json.encode(dict.fromkeys((self.port, *also), backends)) + b"\n")

    async def publish(self, *backends, also=()):
        self.route(*backends, also=also)
        assert await self._reader.readline() == b"{}\n"

    async def connect(self, port=None):
        reader, writer = await asyncio.open_connection(HOST, port or self.port)
        self._stack.callback(writer.close)
        return (await reader.readline()).strip(), reader, writer


@contextlib.asynccontextmanager
async def rigged():
    ours, theirs = socket.socketpair()
    with contextlib.ExitStack() as stack:
        rig = Rig(stack, *await asyncio.open_connection(sock=ours))
        stack.callback(rig.daemon.close)
        async with running(proxy.Proxy(HOST).serve(theirs)) as rig.serving:
            yield rig


async def test_connections_take_turns_and_pass_over_a_task_that_does_not_accept():
    async with rigged() as rig:
        await rig.publish(await rig.backend(b"a"), rig.nobody(), await rig.backend(b"b"))

        assert {(await rig.connect())[0] for _ in range(6)} == {b"a", b"b"}


async def test_each_port_takes_its_own_turns():
    other, hold = ports.reserve()
    async with rigged() as rig:
        backends = [await rig.backend(b"a"), await rig.backend(b"b")]
        with hold:
            await rig.publish(*backends, also=[other])
            answers = [(await rig.connect(port))[0] for _ in range(2) for port in (rig.port, other)]

        assert set(answers[::2]) == set(answers[1::2]) == {b"a", b"b"}


def test_the_proxy_gets_none_of_the_daemons_secrets(monkeypatch):
    monkeypatch.setenv("RAFTCTL_JOIN_CODE", "hush")

    with contextlib.ExitStack() as stack:
        _, theirs = map(stack.enter_context, socket.socketpair())
        process = stack.enter_context(ingress.start_proxy(HOST, theirs))
        stack.callback(process.kill)
        names = list(eventually(psutil.Process(process.pid).environ))

    assert "RAFTCTL_JOIN_CODE" not in names


async def test_every_byte_goes_through_and_so_does_the_end_of_one_direction():
    async with rigged() as rig:
        await rig.publish(await rig.backend(b"a"))
        _, reader, writer = await rig.connect()

        writer.write(bytes(20_000_000))
        writer.write_eof()

        assert await reader.read() == b"20000000"


async def test_an_open_connection_outlasts_its_route_and_its_daemon():
    async with rigged() as rig:
        await rig.publish(await rig.backend(b"old"))
        _, reader, writer = await rig.connect()
        rig.route(await rig.backend(b"new"))
        while (later := await rig.connect())[0] != b"new":
            later[2].close()
        later[2].close()

        rig.daemon.close()
        writer.write_eof()

        assert await reader.read() == b"0"
        await rig.serving
        with pytest.raises(ConnectionRefusedError):
            await rig.connect()


async def test_with_no_task_a_connection_is_closed(monkeypatch):
    monkeypatch.setattr(proxy, "_BACKEND_TIMEOUT", 0.01)
    async with rigged() as rig:
        await rig.publish()

        assert (await rig.connect())[0] == b""


def test_a_port_is_given_only_once_and_never_one_that_is_in_use(monkeypatch):
    first, hold = ports.reserve()
    monkeypatch.setattr(ports, "FIRST", first)
    monkeypatch.setattr(ports, "LAST", first)

    with hold, pytest.raises(OSError, match="is free"):
        ports.reserve()
    with socket.create_server((HOST, first)), pytest.raises(OSError, match="is free"):
        ports.reserve()

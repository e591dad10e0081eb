"""Health checks against real sockets and processes."""

import asyncio
import contextlib
import errno
import os

import pytest

from raftctl.runner.health import checks
from raftctl.runner.linux import libc
from raftctl.runner.task_directory import Launch
from statemachine.model.jobs.spec import HealthSpec
from tests.system.processes import eventually, is_alive
from transports.address import Address


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (b"HTTP/1.1 200 OK\r\n\r\n", None),
        (b"HTTP/1.0 302 Found\r\nLocation: /elsewhere\r\n\r\n", None),
        (b"HTTP/1.1 200 OK\n", None),
        (b"HTTP/1.1 204\r\nnot a header\r\n\r\n", None),
        (b"HTTP/1.1 503 Busy\r\n\r\n", "GET /up: status 503"),
        (b"220 mail ready\r\n", "GET /up: the answer is not HTTP"),
        (b"", "GET /up: the answer is not HTTP"),
        (b"x" * 200_000, "GET /up: the answer is not HTTP"),
        (None, "GET /up: it does not answer"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_an_http_check_says_what_is_wrong(answer, message):
    async def serve(reader, writer):
        with contextlib.closing(writer):
            assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"GET /up HTTP/1.1\r\n")
            writer.write(await reader.read() if answer is None else answer)

    with contextlib.closing(await asyncio.start_server(serve, "127.0.0.1", 0)) as server:
        address = Address(*server.sockets[0].getsockname())
        found = await checks.check_port(address, HealthSpec("http", "/up", timeout=0.05 if answer is None else 60))

    assert (found and found.removesuffix(f" ({address})")) == message


async def test_an_http_check_ends_in_whichever_turn_it_is_cancelled():
    """A check that ignored its cancellation would keep its task from ever being stopped."""

    async def serve(reader, writer):
        with contextlib.closing(writer):
            await reader.readline()
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")

    with contextlib.closing(await asyncio.start_server(serve, "127.0.0.1", 0)) as server:
        address = Address(*server.sockets[0].getsockname())
        for turns in range(1000):
            check = asyncio.create_task(checks.check_port(address, HealthSpec("http", "/up", timeout=60)))
            for _ in range(turns):
                await asyncio.sleep(0)
            if not check.cancel():
                break
            await asyncio.wait([check])
            assert check.cancelled(), f"it went on, although cancelled after {turns} turns"

    assert check.result() is None


async def test_a_tcp_check_needs_only_a_listener():
    with contextlib.closing(await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0)) as server:
        address = Address(*server.sockets[0].getsockname())
        assert await checks.check_port(address, HealthSpec("db")) is None

    assert await checks.check_port(address, HealthSpec("db")) == f"port db: nothing listens there ({address})"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (("true",), None),
        (("sh", "-c", "exit 4"), "its check ended with exit code 4"),
        (("no-such-check",), "cannot run no-such-check: No such file or directory"),
    ],
)
async def test_a_command_check_says_what_is_wrong(tmp_path, command, message):
    health = HealthSpec(command=command, timeout=60)

    assert await checks.check_command(Launch("t", [], {}), {"PATH": os.defpath}, tmp_path, health) == message


async def test_a_command_check_leaves_nothing_behind(tmp_path):
    health = HealthSpec(command=("sh", "-c", "sleep 600 & echo $! > child"), timeout=60)

    await checks.check_command(Launch("t", [], {}), dict(os.environ), tmp_path, health)

    eventually(lambda: not is_alive(int((tmp_path / "child").read_text())))


async def test_a_command_check_that_hangs_is_ended(tmp_path):
    health = HealthSpec(command=("sleep", "600"), timeout=0.05)

    assert "did not end within" in await checks.check_command(Launch("t", [], {}), dict(os.environ), tmp_path, health)


async def test_a_command_check_that_cannot_be_waited_for_only_fails(tmp_path, monkeypatch):
    def out_of_descriptors(_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(libc, "pidfd_open", out_of_descriptors)

    found = await checks.check_command(Launch("t", [], {}), dict(os.environ), tmp_path, HealthSpec(command=("true",)))

    assert found == "cannot wait for its check: Too many open files"

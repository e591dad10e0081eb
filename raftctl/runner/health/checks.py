"""One health check of a task. Each returns what is wrong, or None."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

from msgspec.structs import replace

from raftctl.runner.linux.exits import await_exit
from raftctl.runner.sending import send
from raftctl.runner.supervisor import oom, protocol, tree
from raftctl.runner.task_directory import Launch
from statemachine.model.jobs.service_spec import HealthSpec
from transports import tls
from transports.address import Address

_STATUS_LINE = re.compile(rb"HTTP/[0-9.]+ ([0-9]{3})")
_MAX_BODY, _BODY_TIMEOUT = 2**16, 0.1
_KILL_INTERVAL = 0.05
_NOT_HTTP = "the answer is not HTTP"


async def check_port(address: Address, health: HealthSpec) -> str | None:
    what = f"GET {health.path}" if health.path else f"port {health.port}"
    try:
        async with asyncio.timeout(health.timeout):
            reader, writer = await asyncio.open_connection(address.host, address.port)
            with contextlib.closing(writer):
                fault = await _get(reader, writer, address, health.path) if health.path else None
    except ValueError:  # A line with no end.
        fault = _NOT_HTTP
    except OSError as error:
        fault = f"{tls.why_unreachable(error)} ({address})"
    return fault and f"{what}: {fault}"


async def _get(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, address: Address, path: str) -> str | None:
    """A redirect is not followed: it could lead anywhere."""
    send(writer, f"GET {path} HTTP/1.1\r\nHost: {address}\r\nUser-Agent: raftctl\r\nConnection: close\r\n\r\n".encode())
    if (status := _STATUS_LINE.match(await reader.readline())) is None:
        return _NOT_HTTP
    with contextlib.suppress(OSError, asyncio.IncompleteReadError):  # Hanging up first would put errors in its log.
        async with asyncio.timeout(_BODY_TIMEOUT):
            await reader.readexactly(_MAX_BODY)
    return None if int(status[1]) < 400 else f"status {int(status[1])}"


async def check_in_container(launch: Launch, runc_pid: int, top: Path, health: HealthSpec) -> str | None:
    """runc knows the container only from within its own namespaces."""
    assert launch.container is not None
    enter = "nsenter", "--target", str(runc_pid), "--mount", "--pid", "--net"
    run = launch.container.runc, "--root", str(top / protocol.BUNDLE), "exec", protocol.PAYLOAD
    return await check_command(launch, {}, top, replace(health, command=(*enter, *run, *health.command)))


async def check_command(launch: Launch, env: dict[str, str], work: Path, health: HealthSpec) -> str | None:
    """It runs as the task does, without its secrets or its limits."""
    user, silent = launch.user, subprocess.DEVNULL
    try:
        process = subprocess.Popen(
            health.command,
            cwd=work,
            env=env,
            stdin=silent,
            stdout=silent,
            stderr=silent,
            start_new_session=True,
            user=user.uid if user else None,
            group=user.gid if user else None,
            extra_groups=user.groups if user else None,
        )
    except OSError as error:
        return f"cannot run {health.command[0]}: {error.strerror}"
    if not launch.container:  # runc gives a command the container's score.
        _kill_first(process.pid)
    try:
        async with asyncio.timeout(health.timeout):
            await await_exit(process.pid)
    except TimeoutError:
        return f"its check did not end within {health.timeout:g}s"
    except OSError as error:
        return f"cannot wait for its check: {error.strerror}"
    finally:
        if not launch.container:
            _kill_below(process.pid)
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)  # It has not been reaped, so the ID is still its own.
        await asyncio.to_thread(_end_from_within if launch.container else subprocess.Popen.wait, process)
    return f"its check ended with exit code {process.returncode}" if process.returncode else None


def _kill_first(pid: int) -> None:
    """A daemon has threads, so it cannot do this between fork and exec. The command may have forked by now."""
    oom.kill_first(pid)
    for child in tree.children(pid):
        _kill_first(child)


def _end_from_within(nsenter: "subprocess.Popen[bytes]") -> None:
    """It must live to reap its child. A PID namespace, and so the task, can't end while it holds a zombie."""
    while nsenter.poll() is None:
        _kill_below(nsenter.pid)
        with contextlib.suppress(subprocess.TimeoutExpired):
            nsenter.wait(_KILL_INTERVAL)


def _kill_below(pid: int) -> None:
    for below in tree.children(pid):
        tree.send(below, signal.SIGKILL, parent=pid)

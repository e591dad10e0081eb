"""Starting a daemon in the background, and stopping one. This side imports none of the daemon's own code."""

import asyncio
import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

import msgspec

from raftctl.daemon.config import DaemonConfig, Failed, Progress, Ready, Serving, Unreachable
from statemachine.client.cluster import local_caller
from statemachine.client.rpc.connection import dialling_for
from statemachine.kernel import errors
from statemachine.kernel.transaction import SECOND
from statemachine.model.jobs import spec as specs
from statemachine.node.directory import DataDirectory
from statemachine.protocol.handshake import OPERATOR
from statemachine.protocol.requests import cluster as requests
from statemachine.protocol.requests.cluster import T

_STOP_TIMEOUT = 30.0
_LONGEST_GRACE = 2 * specs.MAX_GRACE
_POLL = 0.02
_SECRET_VARIABLES = ("RAFTCTL_JOIN_CODE", "RAFTCTL_CLUSTER_SECRET")


def launch(orders: DaemonConfig, timeout: float) -> bool:
    """Start a daemon. Returns whether it became ready within `timeout` of its first serving."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "raftctl.daemon"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        cwd="/",
        env={name: value for name, value in os.environ.items() if name not in _SECRET_VARIABLES},
        start_new_session=True,
    )
    try:
        return _follow_start(process, orders, timeout)
    except KeyboardInterrupt:
        process.send_signal(signal.SIGINT)  # It is in a session of its own, so the terminal did not tell it.
        process.wait()
        raise


def _follow_start(process: subprocess.Popen[bytes], orders: DaemonConfig, timeout: float) -> bool:
    assert process.stdin and process.stdout
    with process.stdin:
        process.stdin.write(msgspec.json.encode(orders))
    deadline = None
    with process.stdout:
        while select.select([process.stdout], [], [], deadline and max(0, deadline - time.monotonic()))[0]:
            line = process.stdout.readline()
            match msgspec.json.decode(line, type=Progress) if line else None:
                case Serving():
                    deadline = deadline or time.monotonic() + timeout
                case Ready():
                    return True
                case Unreachable(error):
                    raise errors.Conflict(
                        f"the node is running, but is not ready: {error}.\n"
                        "Open that port. Or run `raftctl stop`, and `raftctl start` with another --advertise."
                    )
                case Failed(code, message):
                    process.wait()
                    raise errors.from_wire(code, message)
                case _:
                    if not (code := process.wait()):
                        raise errors.Error("the daemon was told to stop before it was ready")
                    raise errors.Error(f"the daemon exited with code {code}.\nAdd --foreground to see why.")
    return False


def stop(directory: DataDirectory, timeout: float, *, kill_tasks: bool) -> None:
    """Tell the daemon to stop, and return once it has exited."""
    node = directory.node()
    pid = asyncio.run(_ask(directory, timeout, requests.StopNode(node.id if node else "", kill_tasks)))
    for _ in _polling(_STOP_TIMEOUT + _LONGEST_GRACE * kill_tasks):
        if not directory.is_in_use() and not _is_running(pid):
            return
    raise errors.OutcomeUnknown(f"the daemon, process {pid}, was told to stop and has not exited yet")


def begin_drain(directory: DataDirectory, timeout: float, deadline: float) -> None:
    asyncio.run(_ask(directory, timeout, requests.DrainNode(directory.require_node().id, round(deadline * SECOND))))


async def _ask(directory: DataDirectory, timeout: float, request: requests.Request[T]) -> T:
    caller = local_caller(directory, timeout)
    try:
        with dialling_for(OPERATOR):
            return await caller.request(request)
    finally:
        await caller.close()


def _is_running(pid: int) -> bool:
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and any("raftctl" in word for word in process.cmdline())
    return False


def _polling(seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield
        time.sleep(_POLL)

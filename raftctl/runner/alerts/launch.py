"""Gives the task that delivers an alert its document, and for a webhook its program."""

import asyncio
import json
import os
from pathlib import Path

from msgspec.structs import replace

from raftctl.runner.drivers.process import read_job
from raftctl.runner.task_directory import Launch
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel.errors import Error
from statemachine.model.alerts import document
from statemachine.protocol.requests.cluster import ReadOutput

_STDERR_TIMEOUT = 3.0
_CA_VARIABLES = "SSL_CERT_FILE", "SSL_CERT_DIR"
_WEBHOOK_PROGRAM = Path(__file__).with_name("webhook.py").read_text(encoding="utf-8")
"""The program goes to Python as text, because the task's user may be unable to read the daemon's files."""


async def complete(caller: Caller, launch: Launch) -> Launch:
    """Return the launch of a delivery with the alert in its variables."""
    source = await read_job(caller, document.stderr_source, launch.task)
    stderr = await _last_lines(caller, *source) if source else None
    body = await retry(lambda: caller.read(document.compose, launch.task, stderr))
    parsed = json.loads(body)
    variables = {f"RAFTCTL_ALERT_{name.upper()}": parsed["raftctl"][name] for name in ("id", "event", "job")}
    variables |= {"RAFTCTL_ALERT": body.decode(), "RAFTCTL_ALERT_TEXT": parsed["text"]}
    if launch.command:
        return replace(launch, env=launch.env | variables)
    variables |= {name: os.environ[name] for name in _CA_VARIABLES if name in os.environ}
    return replace(launch, command=["python3", "-I", "-S", "-c", _WEBHOOK_PROGRAM], env=launch.env | variables)


async def _last_lines(caller: Caller, node_id: str, task_id: str) -> bytes | None:
    """Return the end of an ended task's stderr, or None if its node does not give it promptly."""
    data = b""
    request = ReadOutput(node_id, task_id, "stderr", 0, wait=False, tail=document.LINES)
    try:
        async with asyncio.timeout(_STDERR_TIMEOUT):
            while True:
                piece = await caller.request(request)
                data = (data + piece.data)[-document.MAX_STDERR :]
                if piece.ended or not piece.data:
                    return data
                request = replace(request, offset=piece.offset + len(piece.data), tail=None)
    except (Error, TimeoutError):
        return None

"""`status` and `check`: this node's health, and whether the managers hold the same state."""

import contextlib
import time

import click

import statemachine as sm
from raftctl.cli.support import printing, values
from raftctl.cli.support.invocation import Command, Invocation, how_to_start, require_node
from statemachine.client.rpc.connection import dialling_for
from statemachine.model.cluster.nodes import NodeState
from statemachine.protocol.handshake import OPERATOR
from statemachine.protocol.types import HealthCheck, LocalNode
from statemachine.version import VERSION

_ANSWER_TIMEOUT = 3.0
_POLL = 0.1
_DOWN_NODES_NAMED = 10


@click.command(cls=Command)
@click.option("--wait", type=values.DURATION, default="0", help="Wait this long for the node to be healthy.")
def status(invocation: Invocation, wait: float) -> int:
    """Show this node's health, and any nodes that are down. Exits 0 only if this node is healthy."""
    found = await_health(invocation, wait)
    invocation.show(found, lambda: _describe(found))
    return 0 if found.healthy else 1


def await_health(invocation: Invocation, wait: float) -> sm.Status:
    """Return the node's status as soon as it is healthy, or as it is after `wait` seconds."""
    deadline = time.monotonic() + wait
    while True:
        is_last = time.monotonic() >= deadline
        try:
            with dialling_for(OPERATOR):
                found = _ask(invocation, is_last)
            if found.healthy or is_last:
                return found
        except (sm.NotFound, sm.Unavailable):
            if is_last:
                raise
        time.sleep(_POLL)


def _ask(invocation: Invocation, thorough: bool) -> sm.Status:
    """Return the node's status. If the local daemon does not answer, build one from its data directory.

    With `thorough`, that includes the slower checks of the directory's files.
    """
    if invocation.remote:
        with invocation.connect() as cluster:
            return cluster.status()
    directory, timeout = invocation.directory, min(invocation.request_timeout, _ANSWER_TIMEOUT)
    if directory.is_in_use():
        with contextlib.suppress(sm.Unavailable, sm.Halted), sm.connect(directory.path, timeout=timeout) as cluster:
            return cluster.status()
    node = require_node(directory)
    if directory.is_in_use():
        state, detail = NodeState.DOWN, "it is running, but does not answer. It may still be loading its state."
    elif cause := directory.last_error():
        state, detail = NodeState.STOPPED, f"it has stopped: {cause}"
    else:
        state, detail = NodeState.STOPPED, f"it is not running. {how_to_start(directory)}."
    local = LocalNode(node.id, node.name, str(node.address) if node.address else None, None, node.role, state, VERSION)
    checks = [HealthCheck("daemon", False, detail.replace("\n", " "))]
    if thorough:
        from raftctl.daemon import offline

        checks += offline.checks(directory, node)
    return sm.Status(local, None, None, None, 0, False, checks)


def _describe(found: sm.Status) -> None:
    node = found.node
    cluster = next((check for check in found.checks if check.name == "cluster"), None)
    fields = [
        ("cluster", cluster and cluster.detail),
        ("node", f"{node.name}, at {node.address or 'no address yet'}"),
        ("role", node.role),
        ("version", node.version),
        ("leader", found.leader and f"{found.leader} (term {found.term}, applied index {found.applied_index})"),
        ("tolerance", found.leader and f"{found.failure_tolerance} more of the managers may fail"),
        ("healthy", found.healthy),
    ]
    if down := found.down_nodes:
        more = f", and {len(down) - _DOWN_NODES_NAMED:,} more" * (len(down) > _DOWN_NODES_NAMED)
        fields.append(("nodes down", f"{', '.join(down[:_DOWN_NODES_NAMED])}{more}. See `raftctl node ls`"))
    printing.table((), fields)
    print()
    others = (check for check in found.checks if check is not cluster)
    printing.table((), [(check.name, "ok" if check.ok else "failed", check.detail) for check in others])


@click.command(cls=Command)
def check(invocation: Invocation) -> int:
    """Compare the managers' state digests at one log index."""
    found = invocation.cluster.check()
    invocation.show_table(found, ("MANAGER", "DIGEST"), found.digests.items())
    silent = [name for name, digest in found.digests.items() if digest is None]
    if len(set(found.digests.values()) - {None}) > 1:
        printing.error(f"the managers' states differ at index {found.index}", "diverged")
    elif silent:
        printing.error(
            f"no digest came from {', '.join(silent)}. The others agree at index {found.index}.", "digest_missing"
        )
    elif not invocation.wants_json:
        printing.say(f"The managers agree at index {found.index}.")
    return 0 if found.consistent else 1

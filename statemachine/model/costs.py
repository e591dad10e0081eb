"""About how long each built-in command takes to apply, so that the leader puts no more in one entry than it should.

These are estimates, and only the leader uses them. They decide nothing about a command's result.
"""

from collections.abc import Callable
from typing import Any

from statemachine.kernel import blobs, dedup
from statemachine.kernel.views import View
from statemachine.model import builtin
from statemachine.model.cluster import disk_space, gateways, heartbeats, identity
from statemachine.model.disks import leases
from statemachine.model.jobs import commands as job_commands, reconciler
from statemachine.model.jobs.tasks import TASKS_PER_STEP
from statemachine.model.kv import closing, locks, sessions, store as kv

ENTRY = 20_000
"""The microseconds of work that one entry may hold."""
_UNLISTED = ENTRY // 2
"""A built-in command with no estimate is taken to be heavy."""
_LIGHT = 10
"""An app's own commands are taken to be light."""


def _close(view: View, arguments: Any) -> int:
    session = view.get(sessions.sessions, arguments.session)
    return 50 + 15 * (session.keys if session else 0)


def _submit(_: View, arguments: Any) -> int:
    spec = arguments.spec
    if spec.after or spec.schedule or spec.service or spec.mode == "global":
        return _UNLISTED
    return 300 + 40 * min(max(0, spec.slots), TASKS_PER_STEP) + 10 * len(spec.files)


_FIXED = {
    kv.put.name: _LIGHT,
    kv.delete.name: _LIGHT,
    sessions.begin.name: 20,
    sessions.renew.name: 20,
    locks.acquire.name: 50,
    dedup.open_client.name: 20,
    blobs.write.name: 50,
    heartbeats.register.name: 200,
    heartbeats.report_driver_statuses.name: 100,
    identity.claim.name: 100,
    disk_space.report.name: 100,
    gateways.assign.name: 200,
    leases.claim.name: 50,
    leases.renew.name: 50,
    leases.report_unmount.name: 200,
    job_commands.note_fetched.name: 50,
}
_VARYING: dict[str, Callable[[View, Any], int]] = {
    kv.transact.name: lambda _, arguments: 10 + 15 * len(arguments.writes) + len(arguments.if_revisions),
    closing.close.name: _close,
    heartbeats.renew.name: lambda _, arguments: 12 * len(arguments.node_ids),
    reconciler.report.name: lambda _, arguments: 200 + 100 * len(arguments.reports),
    job_commands.submit.name: _submit,
}


def of_call(view: View, command: str, arguments: Any) -> int:
    """In microseconds."""
    if fixed := _FIXED.get(command):
        return fixed
    if varying := _VARYING.get(command):
        return varying(view, arguments)
    return _UNLISTED if command.startswith(builtin.PREFIX) else _LIGHT

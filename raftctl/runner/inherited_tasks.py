"""Deals with the tasks that a node was assigned before its data directory was copied or moved, or it rebooted.

The daemon that received those tasks may still be running on another copy of the directory. So a task counts as
belonging to this copy only if its supervisor holds the lock here, or has recorded its result here.
"""

import contextlib
from functools import partial
from pathlib import Path
from typing import TypeVar

from raftctl.runner.runner import REPORT_BATCH_SIZE
from raftctl.runner.task_directory import TaskDirectory
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel import Index, Record
from statemachine.model.disks import leases
from statemachine.model.jobs import reconciler, tasks
from statemachine.model.jobs.tasks import Report, TaskState
from statemachine.protocol.requests.runner_commands import runner_command

R = TypeVar("R", bound=Record)

_REASON = "its node's data directory was copied, or its machine restarted, after it was given the task"


async def report_unstarted_as_lost(caller: Caller, node_id: str, root: Path) -> None:
    """Report as lost the assigned tasks that were not started in this directory. The runner handles the others."""
    assigned = await _rows(caller, tasks.live_by_node, node_id)
    lost = [
        Report(task.id, TaskState.LOST, task.pid, reason=_REASON)
        for task in assigned
        if not (_is_accounted_for(root, task.id) or TaskDirectory(root / task.id).is_claimed())
    ]
    for start in range(0, len(lost), REPORT_BATCH_SIZE):
        request = runner_command(reconciler.report, tuple(lost[start : start + REPORT_BATCH_SIZE]))
        await retry(partial(caller.request, request))


async def shared_leases(caller: Caller, node_id: str, root: Path) -> set[int]:
    """Return the tokens of the leases on shared disks whose tasks may still be writing from another copy.

    Such a lease must be left to expire. Releasing it would let a second writer in.
    """
    held = await _rows(caller, leases.by_node, node_id)
    return {lease.token for lease in held if lease.spec.kind == "shared" and not _is_accounted_for(root, lease.task)}


def _is_accounted_for(root: Path, task_id: str) -> bool:
    directory = TaskDirectory(root / task_id)
    return directory.is_locked() or directory.final_state() is not None


async def _rows(caller: Caller, index: Index[str, R], node_id: str) -> list[R]:
    """Return this node's current rows in an index."""
    async with contextlib.aclosing(caller.follow(index, node_id)) as updates:
        return list((await anext(updates)).values())

"""Tasks: one attempt at a slot on one node. A task runs at most once, and its state only moves forward."""

import enum
from collections.abc import Iterable
from functools import cached_property

import msgspec
from msgspec.structs import replace

from statemachine.kernel.app import App
from statemachine.kernel.records import Record
from statemachine.kernel.tables import watchable
from statemachine.kernel.transaction import SECOND, Transaction
from statemachine.kernel.views import View
from statemachine.model.cluster import nodes, record as cluster
from statemachine.model.jobs import losses
from statemachine.model.jobs.spec import MAX_PORT_NAME, MAX_PORTS
from statemachine.model.names import by_id_prefix
from transports.address import Address

app = App("raftctl.tasks")

TASKS_PER_STEP = 128
"""The most tasks that one command makes or stops for a job."""
FIRST_BACK_OFF, LONGEST_BACK_OFF = SECOND // 2, 60 * SECOND
_MAX_TEXT, _MAX_NOTES = 500, 12


class TaskState(enum.StrEnum):
    PENDING = "pending"
    ASSIGNED = "assigned"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"
    LOST = "lost"

    @cached_property
    def is_final(self) -> bool:
        return self not in TRANSITIONS


_ENDINGS = {TaskState.SUCCEEDED, TaskState.FAILED, TaskState.STOPPED, TaskState.LOST}

TRANSITIONS = {
    TaskState.PENDING: {TaskState.ASSIGNED, TaskState.STOPPED},
    TaskState.ASSIGNED: {TaskState.RUNNING, *_ENDINGS},
    TaskState.RUNNING: {TaskState.RUNNING, *_ENDINGS},
}
"""A running task is reported again when its health changes."""


class HealthStatus(Record):
    """Of a service's running task."""

    healthy: bool
    addresses: tuple[tuple[str, Address], ...] = ()
    """By the names of its ports."""
    last_error: str | None = msgspec.field(name="complaint", default=None)
    """What its last failed check said."""


class Report(Record):
    """What a task's own node has observed."""

    task: str
    state: TaskState
    pid: int | None = None
    exit_code: int | None = None
    reason: str | None = None
    started_at: float | None = None
    """This and the next are by the node's clock."""
    ended_at: float | None = None
    notes: tuple[str, ...] = ()
    health_status: HealthStatus | None = msgspec.field(name="vitals", default=None)
    ip: str | None = None


class Deletions(Record):
    """How often some of a node's tasks were deleted. It watches this, to know when to ask which."""

    count: int


class Task(Record):
    id: str
    job: str
    iteration: int
    slot: int
    attempt: int = 1
    failures: int = 0
    """Earlier attempts that failed. One that was lost uses up no retry."""
    item: str | None = None
    """Dropped when the task ends, since it may be large."""
    node: str | None = None
    state: TaskState = TaskState.PENDING
    pid: int | None = None
    exit_code: int | None = None
    reason: str | None = None
    ordinal: int | None = None
    """For a slot's last attempt, once it has ended: how many slots had ended before."""
    only_on: str | None = None
    """For a global job, the node whose slot this is."""
    not_before: int | None = None
    """A retry is not placed until the cluster clock reaches this."""
    ran_in: int | None = None
    """If a partial rerun has kept its result for a later iteration, the one in which it ran."""
    template: str | None = None
    """For a service's task, that of its rollout."""
    health_status: HealthStatus | None = msgspec.field(name="vitals", default=None)
    ip: str | None = None
    """Of a container."""
    evicted: bool = False
    """It is to end only because its node is being drained, or lacks the path of its shared disk."""
    created_at: float = 0
    placed_at: float | None = None
    started_at: float | None = None
    stop_asked_at: float | None = None
    ended_at: float | None = None
    notes: tuple[str, ...] = ()

    @property
    def stop(self) -> bool:
        """Whether its node is to stop it."""
        return self.stop_asked_at is not None

    @property
    def is_serving(self) -> bool:
        """One that is told to stop is not, from that same command on, and so before it is signalled."""
        is_healthy = self.health_status is not None and self.health_status.healthy
        return is_healthy and self.state is TaskState.RUNNING and not self.stop

    @property
    def addresses(self) -> tuple[tuple[str, Address], ...]:
        return self.health_status.addresses if self.health_status else ()

    @property
    def was_lost(self) -> bool:
        """Whether it has ended through no fault of its own."""
        return self.state is TaskState.LOST or (self.evicted and (self.state is TaskState.STOPPED or self.pid is None))

    def with_report(self, seen: Report, now: float) -> "Task":
        started_at = _plausible(seen.started_at) or self.started_at
        return replace(
            self,
            state=seen.state,
            pid=seen.pid,
            ip=seen.ip[:15] if seen.ip else self.ip,
            health_status=_bounded(seen.health_status or self.health_status),
            exit_code=seen.exit_code,
            reason=seen.reason and seen.reason[:_MAX_TEXT],
            started_at=started_at or (now if seen.state is TaskState.RUNNING else None),
            ended_at=(_plausible(seen.ended_at) or now) if seen.state.is_final else None,
            notes=tuple(note[:_MAX_TEXT] for note in seen.notes[:_MAX_NOTES]),
        )

    def may_become(self, state: TaskState) -> bool:
        return state in TRANSITIONS.get(self.state, ())


tasks = app.table("tasks", Task)
by_slot = tasks.index("slot", lambda task: (task.job, task.iteration, task.slot, task.attempt))
by_ordinal = tasks.index(
    "ordinal", lambda task: None if task.ordinal is None else (task.job, task.iteration, task.ordinal)
)
placeable = tasks.index(
    "placeable",
    lambda task: (
        (task.job, task.iteration, task.slot) if task.state is TaskState.PENDING and not task.not_before else None
    ),
)
delayed = tasks.index("delayed", lambda task: task.not_before)
pinned = tasks.index("pinned", lambda task: task.only_on and (task.job, task.iteration, task.only_on))
unstopped = tasks.index(
    "unstopped", lambda task: None if task.stop or task.state.is_final else (task.job, task.iteration)
)
serving = watchable(tasks.index("serving", lambda task: task.job if task.is_serving else None), "reader")
live_by_node = watchable(
    tasks.index("node", lambda task: None if task.state.is_final else task.node), "runner", own_rows=True
)
deletions = watchable(app.table("deletions", Deletions), "runner", own_rows=True)


def resolve(view: View, reference: str) -> Task:
    return view.get(tasks, reference) or by_id_prefix(view, tasks, "task", reference)


def delete(tx: Transaction, doomed: Iterable[Task]) -> None:
    told: dict[str, None] = {}
    for task in doomed:
        tx.delete(tasks, task.id)
        tx.delete(losses.deaths, task.id)
        if task.node and tx.get(nodes.nodes, task.node):
            told[task.node] = None
    for node_id in told:
        tx.put(deletions, node_id, Deletions((tx.get(deletions, node_id) or Deletions(0)).count + 1))


@app.query(name="unknown", role="runner")
def unknown(view: View, task_ids: tuple[str, ...]) -> tuple[list[str], float]:
    """Which of these tasks have no record, and when the cluster was last restored."""
    return [task_id for task_id in task_ids if view.get(tasks, task_id) is None], cluster.get(view).restored_at


def back_off(setbacks: int) -> int:
    return int(min(FIRST_BACK_OFF * 2 ** min(setbacks - 1, 20), LONGEST_BACK_OFF)) if setbacks else 0


def _plausible(time: float | None) -> float | None:
    return time if time is not None and 0 < time < 1e11 else None


def _bounded(health: HealthStatus | None) -> HealthStatus | None:
    if health is None:
        return None
    addresses = tuple((name[:MAX_PORT_NAME], address) for name, address in health.addresses[:MAX_PORTS])
    return HealthStatus(health.healthy, addresses, health.last_error and health.last_error[:_MAX_TEXT])

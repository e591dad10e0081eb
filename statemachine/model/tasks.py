"""Tasks: one attempt at a slot on one node. A task runs at most once, and its state only moves forward."""

import enum

from statemachine.kernel.app import App
from statemachine.kernel.records import Record

app = App("raftctl.tasks")


class TaskState(enum.StrEnum):
    PENDING = "pending"
    ASSIGNED = "assigned"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"
    LOST = "lost"

    @property
    def is_final(self) -> bool:
        return self not in TRANSITIONS


_ENDINGS = {TaskState.SUCCEEDED, TaskState.FAILED, TaskState.STOPPED, TaskState.LOST}

TRANSITIONS = {
    TaskState.PENDING: {TaskState.ASSIGNED, TaskState.STOPPED},
    TaskState.ASSIGNED: {TaskState.RUNNING, *_ENDINGS},
    TaskState.RUNNING: _ENDINGS,
}


class Report(Record):
    """What a task's own node has observed."""

    task: str
    state: TaskState
    pid: int | None = None
    exit_code: int | None = None
    reason: str | None = None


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
    stop: bool = False
    """Its node is to stop it."""
    state: TaskState = TaskState.PENDING
    pid: int | None = None
    exit_code: int | None = None
    reason: str | None = None
    ordinal: int | None = None
    """For a slot's last attempt, once it has ended: how many slots had ended before."""

    def may_become(self, state: TaskState) -> bool:
        return state in TRANSITIONS.get(self.state, ())


tasks = app.table("tasks", Task)
by_slot = tasks.index("slot", lambda task: (task.job, task.iteration, task.slot, task.attempt))
by_ordinal = tasks.index(
    "ordinal", lambda task: None if task.ordinal is None else (task.job, task.iteration, task.ordinal)
)
queued = tasks.index("queued", lambda task: (task.job, task.slot) if task.state is TaskState.PENDING else None)
unstopped = tasks.index("unstopped", lambda task: None if task.stop or task.state.is_final else task.job)
live_by_node = tasks.index("node", lambda task: None if task.state.is_final else task.node)

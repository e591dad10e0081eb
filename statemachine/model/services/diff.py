"""Compares a service's tasks with its spec, and says which tasks to start, stop and delete.

This module only reads the state. `reconciler.py` applies the result.
"""

from dataclasses import dataclass, field
from itertools import count, islice

from statemachine.kernel import View
from statemachine.model.cluster import nodes
from statemachine.model.disks import leases, records as disks
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.jobs.records import JobRecord, Phase
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.jobs.tasks import Task, TaskState
from statemachine.model.scheduling import confinement
from statemachine.model.scheduling.eligibility import is_eligible, mismatch
from statemachine.model.services import endpoints

_ENDED_KEPT = 2


@dataclass
class ServiceSlot:
    """One slot of a service, with its tasks from every iteration, grouped by what should happen to them."""

    slot: int
    only_on: str | None = None
    is_wanted: bool = False
    """Whether the current spec calls for this slot."""
    may_start: bool = True
    """Whether the slot may be given a new task.

    It is False for a global service's slot on a stopped or cordoned node, which keeps its task but gets no new one.
    """
    current: Task | None = None
    """The live task that runs the current template, if there is one."""
    outdated: list[Task] = field(default_factory=list)
    """The live tasks that must be replaced.

    Each runs an old template, must leave its node, or listens on a port that has since been published.
    """
    stopping: list[Task] = field(default_factory=list)
    """The live tasks that have been told to stop."""
    is_clearing: bool = False
    """Whether a stopping task will end soon.

    A task on a stopped node does not count, because it may take minutes and other slots should not wait for it.
    """
    ended: list[Task] = field(default_factory=list)
    """The slot's tasks that have ended, oldest first."""

    @property
    def is_up(self) -> bool:
        """Whether the slot's current task receives traffic."""
        return self.current is not None and self.current.is_serving

    @property
    def is_served(self) -> bool:
        """Whether any task of the slot, current or outdated, receives traffic."""
        return self.is_up or any(task.is_serving for task in self.outdated)

    @property
    def is_done(self) -> bool:
        """Whether the slot's current task receives traffic, and its old tasks no longer hold up the update."""
        return not (self.outdated or self.is_clearing) and self.is_up

    @property
    def is_changing_over(self) -> bool:
        """Whether a replacement in this slot has begun and has not finished."""
        return self.is_clearing or bool(self.current and self.outdated)


@dataclass
class ServiceDiff:
    """A service's slots, and the actions that would bring them closer to its spec. It is false if there are none."""

    replicas: list[ServiceSlot]
    to_start: list[ServiceSlot] = field(default_factory=list)
    to_stop: list[Task] = field(default_factory=list)
    to_delete: list[Task] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.to_start or self.to_stop or self.to_delete)

    @property
    def needed(self) -> list[ServiceSlot]:
        """The slots that should have a healthy task now."""
        return [replica for replica in self.replicas if replica.is_wanted and replica.may_start]


def compute_diff(view: View, job: JobRecord) -> ServiceDiff:
    """Return what to start, stop and delete next for a service, within the parallelism of its update policy."""
    assert job.rollout is not None
    spec = confinement.spec_to_place(view, job)
    assert spec.service is not None
    found, stale = _group_by_slot(view, job, spec)
    diff, update = ServiceDiff(found, to_delete=stale), spec.service.update
    is_paused = job.rollout.phase is Phase.STALLED and update.on_failure == "pause"
    # An update waits for every new task, also one that has failed after the old had gone. A drain waits for its own.
    updates = sum(each.is_changing_over or not (each.is_up or each.outdated) for each in diff.needed)
    moves = sum(each.is_changing_over for each in diff.needed)
    kept = _tasks_kept_for_traffic(view, diff) if update.order == "start-first" else set()
    for replica in found:
        if not replica.is_wanted:
            diff.to_stop += (task for task in (replica.current, *replica.outdated) if task and task.id not in kept)
        elif replica.is_up:
            diff.to_stop += replica.outdated
        elif replica.is_served and (useless := [task for task in replica.outdated if not task.is_serving]):
            diff.to_stop += useless  # A superseded update left these tasks, and the next may need their room.
        elif replica.current or not replica.may_start:
            pass
        elif not replica.outdated:
            is_taken = any(each.iteration == job.iteration for each in replica.stopping)
            if not (replica.stopping and (update.order == "stop-first" or is_taken)):
                diff.to_start.append(replica)
        elif any(_must_leave(view, task) for task in replica.outdated):
            if spec.disks:
                diff.to_stop += replica.outdated
            elif moves < update.parallelism:
                moves += 1
                diff.to_start.append(replica)
        elif not is_paused and (updates < update.parallelism or not replica.is_served):
            updates += 1
            if update.order == "start-first":
                diff.to_start.append(replica)
            else:
                diff.to_stop += replica.outdated
        is_history = replica.is_wanted or job.state.is_final
        diff.to_delete += replica.ended[:-_ENDED_KEPT] if is_history else replica.ended
    return diff


def _tasks_kept_for_traffic(view: View, diff: ServiceDiff) -> set[str]:
    """Return the IDs of old tasks that keep running although their slots are no longer wanted.

    An update of `mode` or `constraints` changes the set of slots. One old task stays for each new slot that is not
    served yet.
    """
    old = (task for replica in diff.replicas if not replica.is_wanted for task in replica.outdated)
    usable = (task.id for task in old if task.is_serving and not _must_leave(view, task))
    return set(islice(usable, sum(not replica.is_served for replica in diff.needed)))


def _group_by_slot(view: View, job: JobRecord, spec: JobSpec) -> tuple[list[ServiceSlot], list[Task]]:
    """Return the slots that have or need tasks, and the pending tasks that will never be placed."""
    assert job.rollout is not None
    found: dict[int | str, ServiceSlot] = {}
    if job.state.is_final:
        pass
    elif spec.mode == "replicated":
        found = {slot: ServiceSlot(slot, is_wanted=True) for slot in range(spec.slots)}
    else:
        for node in view.values(nodes.nodes):
            if not (node.is_gone or node.drain or mismatch(node, spec)):
                found[node.id] = ServiceSlot(-1, node.id, True, may_start=is_eligible(node, spec))
    stale = []
    for _, task in view.find(tasks.by_slot, job.name):
        replica = found.setdefault(task.only_on or task.slot, ServiceSlot(task.slot, task.only_on))
        replica.slot = task.slot
        if task.state.is_final:
            replica.ended.append(task)
        elif task.state is TaskState.PENDING and not (task.iteration == job.iteration and replica.is_wanted):
            stale.append(task)
        elif task.stop:
            replica.stopping.append(task)
            replica.is_clearing |= nodes.require(view, task.node or "").state is not nodes.NodeState.STOPPED
        elif task.template != job.rollout.template or _must_leave(view, task) or endpoints.is_blocked_by(view, task):
            replica.outdated.append(task)
        else:
            _take_current(replica, task)
    taken = {replica.slot for replica in found.values()}
    free = (slot for slot in count() if slot not in taken)
    for replica in found.values():
        replica.slot = next(free) if replica.slot < 0 else replica.slot
    return list(found.values()), stale


def _take_current(replica: ServiceSlot, task: Task) -> None:
    """Make `task` the slot's current task, or mark it as outdated if the slot has a better one.

    A cancelled drain can leave two up-to-date tasks in a slot. The older one stays, unless only the newer is healthy.
    """
    if replica.current is None:
        replica.current = task
    elif task.is_serving and not replica.current.is_serving:
        replica.outdated.append(replica.current)
        replica.current = task
    else:
        replica.outdated.append(task)


def _must_leave(view: View, task: Task) -> bool:
    """Return whether a task must move, because its node is being drained or one of its disks is being moved."""
    node = view.get(nodes.nodes, task.node or "")
    has_disks = jobs.spec_of(view, task.job, task.iteration).disks
    held = (disks.resolve(view, lease.disk) for lease in leases.of_task(view, task.id)) if has_disks else ()
    return node is not None and (node.drain is not None or any(disk.incoming for disk in held))

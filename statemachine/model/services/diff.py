"""What is to be done about each slot of a service. It only reads: `services.py` carries it out."""

from dataclasses import dataclass, field
from itertools import count, islice

from statemachine.kernel.views import View
from statemachine.model.cluster import nodes
from statemachine.model.disks import leases, records as disks
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.jobs.records import JobRecord, Phase
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.jobs.tasks import Task, TaskState
from statemachine.model.scheduling.eligibility import is_eligible, mismatch
from statemachine.model.services import endpoints

_ENDED_KEPT = 2


@dataclass
class ServiceSlot:
    """One slot, with its tasks of every iteration."""

    slot: int
    only_on: str | None = None
    is_wanted: bool = False
    may_start: bool = True
    """A global service keeps what it has on a node that is stopped or cordoned, and starts nothing there."""
    current: Task | None = None
    outdated: list[Task] = field(default_factory=list)
    """They run another template, must leave their node, or have a port that has been published since."""
    stopping: list[Task] = field(default_factory=list)
    is_clearing: bool = False
    """One of those will soon have gone. One on a stopped node may take minutes, which other slots do not wait for."""
    ended: list[Task] = field(default_factory=list)
    """The oldest first."""

    @property
    def is_up(self) -> bool:
        return self.current is not None and self.current.is_serving

    @property
    def is_served(self) -> bool:
        return self.is_up or any(task.is_serving for task in self.outdated)

    @property
    def is_done(self) -> bool:
        return not (self.outdated or self.is_clearing) and self.is_up

    @property
    def is_changing_over(self) -> bool:
        return self.is_clearing or bool(self.current and self.outdated)


@dataclass
class ServiceDiff:
    replicas: list[ServiceSlot]
    to_start: list[ServiceSlot] = field(default_factory=list)
    to_stop: list[Task] = field(default_factory=list)
    to_delete: list[Task] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.to_start or self.to_stop or self.to_delete)

    @property
    def needed(self) -> list[ServiceSlot]:
        return [replica for replica in self.replicas if replica.is_wanted and replica.may_start]


def compute_diff(view: View, job: JobRecord) -> ServiceDiff:
    assert job.rollout is not None
    spec = jobs.current_spec(view, job)
    assert spec.service is not None
    found, stale = _muster(view, job, spec)
    todo, update = ServiceDiff(found, to_delete=stale), spec.service.update
    is_paused = job.rollout.phase is Phase.STALLED and update.on_failure == "pause"
    # An update waits for every new task, also one that has failed after the old had gone. A drain waits for its own.
    updates = sum(each.is_changing_over or not (each.is_up or each.outdated) for each in todo.needed)
    moves = sum(each.is_changing_over for each in todo.needed)
    stand_ins = _stand_ins(view, todo) if update.order == "start-first" else set()
    for replica in found:
        if not replica.is_wanted:
            todo.to_stop += (task for task in (replica.current, *replica.outdated) if task and task.id not in stand_ins)
        elif replica.is_up:
            todo.to_stop += replica.outdated
        elif replica.is_served and (useless := [task for task in replica.outdated if not task.is_serving]):
            todo.to_stop += useless  # Of an update that was overtaken. The next one may need their room.
        elif replica.current or not replica.may_start:
            pass
        elif not replica.outdated:
            is_taken = any(each.iteration == job.iteration for each in replica.stopping)
            if not (replica.stopping and (update.order == "stop-first" or is_taken)):
                todo.to_start.append(replica)
        elif any(_must_leave(view, task) for task in replica.outdated):
            if spec.disks:
                todo.to_stop += replica.outdated
            elif moves < update.parallelism:
                moves += 1
                todo.to_start.append(replica)
        elif not is_paused and (updates < update.parallelism or not replica.is_served):
            updates += 1
            if update.order == "start-first":
                todo.to_start.append(replica)
            else:
                todo.to_stop += replica.outdated
        is_history = replica.is_wanted or job.state.is_final
        todo.to_delete += replica.ended[:-_ENDED_KEPT] if is_history else replica.ended
    return todo


def _stand_ins(view: View, todo: ServiceDiff) -> set[str]:
    """An update of `mode` or `constraints` wants other slots. For each that is not served yet, an old task stays."""
    old = (task for replica in todo.replicas if not replica.is_wanted for task in replica.outdated)
    able = (task.id for task in old if task.is_serving and not _must_leave(view, task))
    return set(islice(able, sum(not replica.is_served for replica in todo.needed)))


def _muster(view: View, job: JobRecord, spec: JobSpec) -> tuple[list[ServiceSlot], list[Task]]:
    """The slots that have tasks or should, and the tasks that were never placed and will not be."""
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
    """A drain that is called off leaves two. The older stays, unless only the newer is healthy."""
    if replica.current is None:
        replica.current = task
    elif task.is_serving and not replica.current.is_serving:
        replica.outdated.append(replica.current)
        replica.current = task
    else:
        replica.outdated.append(task)


def _must_leave(view: View, task: Task) -> bool:
    """Its node is being drained, or one of its disks is being moved."""
    node = view.get(nodes.nodes, task.node or "")
    has_disks = jobs.spec_of(view, task.job, task.iteration).disks
    held = (disks.resolve(view, lease.disk) for lease in leases.of_task(view, task.id)) if has_disks else ()
    return node is not None and (node.drain is not None or any(disk.incoming for disk in held))

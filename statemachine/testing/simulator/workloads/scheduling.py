"""A workload of jobs that compete for GPUs and licences at several priorities, and the checks of who gets them."""

import contextlib
from collections import Counter
from collections.abc import Awaitable

from statemachine.kernel import View
from statemachine.kernel.errors import NotFound
from statemachine.kernel.transaction import TableChange
from statemachine.model import devices
from statemachine.model.cluster import heartbeats, nodes, record as cluster_record
from statemachine.model.devices import Devices, Gpu
from statemachine.model.jobs import commands as job_commands, records as jobs, tasks
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.jobs.tasks import Task, TaskState
from statemachine.replica.member import Member
from statemachine.testing.simulator.cluster import SimulatedCluster
from statemachine.testing.simulator.invariants import Invariants
from statemachine.testing.simulator.node import SimulatedNode
from statemachine.testing.simulator.workloads.operator import OperatorWorkload

_NAMES = "gpu-a", "gpu-b", "gpu-c"
_GPUS = tuple(Gpu(str(index), f"GPU-{index}") for index in range(3))
_LICENCES = (("licence", 1),)
_SLOTS = 8


class SchedulingWorkload(OperatorWorkload):
    """Applies and reruns jobs that need GPUs, while two nodes keep changing which GPUs they offer."""

    def __init__(self, cluster: SimulatedCluster, invariants: Invariants) -> None:
        super().__init__(cluster, longest_pause=2.0)
        self._invariants = invariants
        cluster.observers.append(self._observe)

    def start(self) -> None:
        self._offering = list(self._cluster.nodes)[-2:]
        for name in self._offering:
            self._cluster.complete(self._offer(name))
        self._start_acting(lambda: self._caller.call(job_commands.apply, tuple(map(self._spec, _NAMES))))

    async def stop(self) -> None:
        """Stop the random actions, and give every node GPUs, as the faults may have removed those that had some."""
        await super().stop()
        self._caller = self._caller.options(timeout=30)
        for name in list(self._cluster.nodes):
            with contextlib.suppress(NotFound):
                await self._offer(name)

    def _act(self) -> Awaitable[object]:
        name = self._random.choice(_NAMES)
        match self._random.choice(["apply", "rerun", "offer"]):
            case "apply":
                return self._caller.call(job_commands.apply, (self._spec(name),))
            case "rerun":
                return self._caller.call(job_commands.rerun, name, None)
        return self._offer(self._random.choice(self._offering))

    async def _offer(self, node_id: str) -> None:
        offered = Devices(tuple(self._random.sample(_GPUS, 2)), _LICENCES)
        await self._caller.call(heartbeats.report_devices, node_id, offered)

    def _spec(self, name: str) -> JobSpec:
        gpus, counted = self._random.choice([(1, ()), (1, ()), (1, ()), (1, ()), (2, ()), (1, _LICENCES)])
        priority = self._random.randrange(3)
        return JobSpec(name, ("work",), _SLOTS, gpus=gpus, counted=counted, priority=priority, lost_after=2.0)

    def _observe(self, node: SimulatedNode, member: Member) -> None:
        priorities = _PriorityChecker(self._cluster.counts)

        def on_change(change: TableChange | None) -> None:
            view = member.store.view
            if node.member is not member:  # A member that crashed during a save still finishes its current step.
                return
            if change is None or change.table is not tasks.tasks:
                priorities.forget()
            elif change.new and change.new.state is TaskState.ASSIGNED and change.old and not change.old.node:
                self._cluster.counts["GPU granted"] += len(devices.granted_to(view, change.key))
                if violation := _check_holders(view, change.new.node) or priorities.check(view, change.new):
                    self._invariants.fail(violation)

        member.store.feed.subscribe(on_change, tasks.tasks, jobs.specs)


def _check_holders(view: View, node_id: str) -> str | None:
    """Describe how a node's live tasks share a device, if they do. This trusts nothing in the node's record."""
    holders, licences = Counter[str | None](), 0
    for _, task in view.find(tasks.live_by_node, node_id):
        spec, granted = jobs.spec_of(view, task.job, task.iteration), devices.granted_to(view, task.id)
        if len(granted) != spec.gpus:
            return f"a task of job {task.job} was granted {len(granted)} GPUs instead of {spec.gpus}"
        holders.update(gpu.uuid for gpu in granted)
        licences += len(spec.counted)
    if max(licences, *holders.values(), 0) > 1:
        return f"a device of {nodes.name_of(view, node_id)} has two holders"
    return None


class _PriorityChecker:
    """Checks that no task is placed while one with the same needs and a higher priority goes on waiting.

    A plan cannot know of what happens while it is being committed. So this counts only the tasks that were already
    waiting when the plan before it was applied, and only if no spec or node has changed since.
    """

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self.forget()

    def forget(self) -> None:
        self._plan: object = None
        self._waiting: set[tuple[str, str, int]] = set()
        self._passed_over: set[tuple[str, str, int]] = set()

    def check(self, view: View, placed: Task) -> str | None:
        if self._plan != (plan := (view.clock, placed.placed_at)):
            changes = cluster_record.get(view).node_changes
            placeable = (task for name in _NAMES for task in _placeable(view, name))
            waiting = {(task.job, task.id, changes) for task in placeable}
            self._plan, self._waiting, self._passed_over = plan, waiting, waiting & self._waiting
        ours = jobs.spec_of(view, placed.job, placed.iteration)
        for name in sorted({name for name, *_ in self._passed_over}):
            theirs = jobs.current_spec(view, jobs.resolve(view, name))
            if (theirs.gpus, theirs.counted) == (ours.gpus, ours.counted):
                if theirs.priority > ours.priority:
                    return f"job {placed.job} overtook job {name}, which has a higher priority"
                self._counts["priority respected"] += theirs.priority < ours.priority
        return None


def _placeable(view: View, name: str) -> list[Task]:
    job = view.get(jobs.jobs, name)
    return [task for _, task in view.find(tasks.placeable, name, job.iteration)] if job and job.may_place else []

"""An operator who updates a service and drains nodes in a simulation, and what must hold for its replicas."""

import asyncio
import contextlib
from itertools import count
from random import Random

from statemachine.kernel.errors import Conflict, NotFound, OutcomeUnknown, Unavailable
from statemachine.kernel.transaction import SECOND, TableChange
from statemachine.model.cluster import drains, nodes
from statemachine.model.jobs import commands as job_commands, records as jobs, tasks
from statemachine.model.jobs.records import Phase
from statemachine.model.jobs.spec import JobSpec, Service, UpdateSpec
from statemachine.model.jobs.tasks import TaskState
from statemachine.replica.member import Member
from statemachine.testing.simulator.cluster import SimulatedCluster
from statemachine.testing.simulator.invariants import Invariants
from statemachine.testing.simulator.node import SimulatedNode

NAME, REPLICAS = "web", 2
_LONGEST_PAUSE = 4.0


class Rollouts:
    """Every update is start-first, and some of its tasks never turn healthy."""

    def __init__(self, cluster: SimulatedCluster, invariants: Invariants) -> None:
        self._cluster, self._invariants, self._caller = cluster, invariants, cluster.caller(timeout=3)
        self._random, self._versions = Random(cluster.random.random()), count(1)
        self._drained: dict[str, None] = {}
        self._stopping = False
        cluster.observers.append(self._observe)

    def start(self) -> None:
        self._cluster.complete(self.update())
        self._cluster.await_(self.has_its_count, 120)
        self._task = self._cluster.clients.create_task(self._run())

    async def stop(self) -> None:
        self._stopping = True
        await self._task
        for name in self._drained:
            with contextlib.suppress(NotFound):
                await self._caller.options(timeout=30).call(nodes.cordon, name, False)

    def has_its_count(self) -> bool:
        """By the cluster's books, and by what really runs on the nodes."""
        leader = self._cluster.leader()
        view = leader.member.store.view if leader and leader.member else None
        if view is None or (job := view.get(jobs.jobs, NAME)) is None or job.rollout is None:
            return False
        listed = sorted(task_id for task_id, _ in view.find(tasks.serving, NAME))
        up = (node for node in self._cluster.nodes.values() if node.is_up)
        running = sorted(task_id for node in up for task_id, state in node.ledger.items() if state is TaskState.RUNNING)
        return job.rollout.phase is Phase.STEADY and len(listed) == REPLICAS and running == listed

    async def _run(self) -> None:
        while not self._stopping:
            with contextlib.suppress(Conflict, NotFound, OutcomeUnknown, Unavailable):
                await self._random.choice([self.update, self.update, self._drain, self._roll_back])()
            await asyncio.sleep(_LONGEST_PAUSE * self._random.random())

    async def update(self) -> None:
        service = Service(update=UpdateSpec(parallelism=self._random.choice([1, 2]), timeout=3))
        spec = JobSpec(NAME, ("serve", str(next(self._versions))), REPLICAS, service=service)
        await self._caller.call(job_commands.apply, (spec,))

    async def _drain(self) -> None:
        self._drained[name := self._random.choice(list(self._cluster.nodes))] = None
        await self._caller.call(drains.begin, name, SECOND, False)
        self._cluster.counts["drain"] += 1

    async def _roll_back(self) -> None:
        await self._caller.call(job_commands.rollback, NAME)

    def _observe(self, node: SimulatedNode, member: Member) -> None:
        """A node's death may leave a slot unserved. Being told to stop never does, so updates keep the count up."""
        serving = {task_id: task.slot for task_id, task in member.store.view.find(tasks.serving, NAME)}

        def note(change: TableChange | None) -> None:
            if change is None:
                serving.clear()
                serving.update((task_id, task.slot) for task_id, task in member.store.view.find(tasks.serving, NAME))
            elif change.new and change.new.is_serving:
                serving[change.key] = change.new.slot
            elif serving.pop(change.key, None) is not None and change.new.stop and node.member is member:
                if change.new.slot not in serving.values():
                    self._invariants.fail(f"the only healthy task of slot {change.new.slot} was told to stop")
                self._cluster.counts["healthy task replaced"] += member.engine.leading

        member.store.feed.subscribe(note, tasks.tasks)

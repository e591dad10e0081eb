"""A workload that updates a service and drains nodes, with checks that the service stays available."""

import contextlib
from itertools import count

from statemachine.kernel import SECOND
from statemachine.kernel.errors import NotFound
from statemachine.kernel.transaction import TableChange
from statemachine.model.cluster import drains, nodes
from statemachine.model.jobs import commands as job_commands, records as jobs, tasks
from statemachine.model.jobs.records import Phase
from statemachine.model.jobs.spec import JobSpec, Service, UpdateSpec
from statemachine.model.jobs.tasks import TaskState
from statemachine.replica.member import Member
from statemachine.testing.simulator.cluster import SimulatedCluster
from statemachine.testing.simulator.invariants import Invariants
from statemachine.testing.simulator.node import SimulatedNode
from statemachine.testing.simulator.workloads.operator import OperatorWorkload

NAME, REPLICAS = "web", 2


class ServiceWorkload(OperatorWorkload):
    """Updates one service start-first, rolls it back, and drains nodes. Some of its tasks never become healthy."""

    def __init__(self, cluster: SimulatedCluster, invariants: Invariants) -> None:
        super().__init__(cluster, longest_pause=4.0)
        self._invariants, self._versions = invariants, count(1)
        self._drained: dict[str, None] = {}
        cluster.observers.append(self._observe)

    def start(self) -> None:
        self._cluster.complete(self.update())
        self._cluster.await_(self.has_full_count, 120)
        self._start_acting(self._act)

    async def stop(self) -> None:
        """Stop acting, and uncordon the nodes that were drained."""
        await super().stop()
        for name in self._drained:
            with contextlib.suppress(NotFound):
                await self._caller.options(timeout=30).call(nodes.cordon, name, False)

    def has_full_count(self) -> bool:
        """Return whether the service is steady at its replica count, both in the cluster's records and on the nodes."""
        view = self._cluster.leader_view()
        if view is None or (job := view.get(jobs.jobs, NAME)) is None or job.rollout is None:
            return False
        listed = sorted(task_id for task_id, _ in view.find(tasks.serving, NAME))
        up = (node for node in self._cluster.nodes.values() if node.is_up)
        running = sorted(task for node in up for task, state in node.task_states.items() if state is TaskState.RUNNING)
        return job.rollout.phase is Phase.STEADY and len(listed) == REPLICAS and running == listed

    async def _act(self) -> None:
        await self._random.choice([self.update, self.update, self._drain, self._roll_back])()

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
        """Check on this replica that the only healthy task of a slot is never told to stop.

        A node's failure may leave a slot unserved, but an update or a drain must not.
        """
        serving = {task_id: task.slot for task_id, task in member.store.view.find(tasks.serving, NAME)}

        def on_change(change: TableChange | None) -> None:
            if change is None:
                serving.clear()
                serving.update((task_id, task.slot) for task_id, task in member.store.view.find(tasks.serving, NAME))
            elif change.new and change.new.is_serving:
                serving[change.key] = change.new.slot
            elif serving.pop(change.key, None) is not None and change.new.stop and node.member is member:
                if change.new.slot not in serving.values():
                    self._invariants.fail(f"the only healthy task of slot {change.new.slot} was told to stop")
                self._cluster.counts["healthy task replaced"] += member.engine.leading

        member.store.feed.subscribe(on_change, tasks.tasks)

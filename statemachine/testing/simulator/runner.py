"""A stand-in for a node's runner. It speaks the real protocol, and its payloads are timers."""

import asyncio
from functools import partial
from random import Random

from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel.errors import Rejected, Removed
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.jobs.tasks import HealthStatus, Report, Task, TaskState
from statemachine.protocol.requests.cluster import ReportTasks
from statemachine.runtime.concurrency import Signal, race
from statemachine.testing.simulator.mounts import SimulatedMounts

_LONGEST_RUNS = 0.3, 2.0, 6.0
_FAILURE_RATE = 0.25

StateStore = dict[str, TaskState]
"""The tasks that a node has taken up. It outlasts the power."""


class SimulatedRunner:
    """For one start of a node."""

    def __init__(
        self, caller: Caller, node_id: str, ledger: StateStore, random: Random, mount_manager: SimulatedMounts | None
    ) -> None:
        self._mount_manager = mount_manager
        self._caller, self._node_id, self._ledger, self._random = caller, node_id, ledger, random
        self._assigned: dict[str, Task] = {}
        self._healthy: set[str] = set()
        self._changed = Signal()
        ledger.update({task_id: TaskState.LOST for task_id, state in ledger.items() if not state.is_final})

    async def run(self) -> None:
        await race(
            self._follow_assignments(),
            self._send_reports(),
            *([self._mount_manager.run()] if self._mount_manager else []),
        )

    async def _follow_assignments(self) -> None:
        async for assigned in self._caller.follow(tasks.live_by_node, self._node_id):
            for task in assigned.values():
                self._obey(task)
            self._assigned = dict(assigned)
            for task_id in self._ledger:
                if task_id not in assigned:  # It was given up while this node was away.
                    self._end(task_id, TaskState.STOPPED)
            self._changed.fire()

    def _obey(self, task: Task) -> None:
        if task.id not in self._ledger:
            self._ledger[task.id] = TaskState.ASSIGNED
            if self._mount_manager:
                self._caller.spawn(partial(self._prepare, task, self._mount_manager))
            else:
                self._start(task)
        if task.stop:
            self._end(task.id, TaskState.STOPPED)

    async def _prepare(self, task: Task, mount_manager: SimulatedMounts) -> None:
        try:
            spec = await retry(partial(self._caller.read, jobs.spec_of, task.job, task.iteration))
            if spec.disks and not self._ledger[task.id].is_final:
                await mount_manager.take(task.id, partial(self._end, task.id, TaskState.LOST))
        except (Rejected, Removed):  # A node that was removed stops as soon as its own link hears of that.
            self._end(task.id, TaskState.LOST)
        if not self._ledger[task.id].is_final:
            self._start(task)
            self._changed.fire()

    def _start(self, task: Task) -> None:
        self._ledger[task.id] = TaskState.RUNNING
        seconds = self._random.choice(_LONGEST_RUNS) * self._random.random()
        ending = TaskState.FAILED if self._random.random() < _FAILURE_RATE else TaskState.SUCCEEDED
        if not task.template:
            asyncio.get_running_loop().call_later(seconds, self._end, task.id, ending)
        elif ending is TaskState.SUCCEEDED:
            asyncio.get_running_loop().call_later(seconds / 4, self._turn_healthy, task.id)
        else:
            asyncio.get_running_loop().call_later(2 * seconds, self._end, task.id, ending)

    def _turn_healthy(self, task_id: str) -> None:
        self._healthy.add(task_id)
        self._changed.fire()

    def _end(self, task_id: str, ending: TaskState) -> None:
        if not self._ledger[task_id].is_final:
            self._ledger[task_id] = ending
            if self._mount_manager:
                self._mount_manager.vacate(task_id)
            self._changed.fire()

    async def _send_reports(self) -> None:
        sent: dict[str, Report] = {}

        def news() -> tuple[Report, ...]:
            begun = (task_id for task_id in self._assigned if self._ledger[task_id] is not TaskState.ASSIGNED)
            return tuple(report for report in map(self._report_on, begun) if sent.get(report.task) != report)

        while await self._changed.until(news):
            batch = news()
            sent |= {report.task: report for report in batch}
            await retry(partial(self._caller.request, ReportTasks(batch)))

    def _report_on(self, task_id: str) -> Report:
        return Report(
            task_id, self._ledger[task_id], health_status=HealthStatus(True) if task_id in self._healthy else None
        )

"""Runs the tasks that name this node, and reports what becomes of them."""

import asyncio
import time
from functools import partial
from itertools import islice
from pathlib import Path

from loguru import logger

from raftctl.runner.archive import Archive
from raftctl.runner.attempt import Attempt
from raftctl.runner.collector import Collector, TaskRetention
from raftctl.runner.launcher import Launcher
from raftctl.runner.ledger import Ledger
from raftctl.runner.spawner import Spawner
from raftctl.runner.task_directory import TaskDirectory
from statemachine.client.caller import Caller
from statemachine.client.connection import insist
from statemachine.concurrency import Signal
from statemachine.model import tasks
from statemachine.model.tasks import Report, Task
from statemachine.protocol.requests import ReportTasks

_REPORTS_AT_ONCE = 128


class Runner:
    def __init__(
        self, root: Path, ledger: Ledger, spawner: Spawner, launcher: Launcher, retention: TaskRetention
    ) -> None:
        self.root, self._ledger, self._spawner, self._launcher = root, ledger, spawner, launcher
        self.archive = Archive(root, ledger)
        self._collector = Collector(root, ledger, retention)
        self._attempts: dict[str, Attempt] = {}
        """The tasks that have not ended here."""
        self._ended: set[str] = set()
        """Those that have, while the cluster may still count them as live."""
        self._assigned: dict[str, Task] | None = None
        """None until the cluster has said."""
        self._reports: dict[str, Report] = {}
        self._changed = Signal()
        self._accepting = True
        self.has_adopted = asyncio.Event()

    async def run(self, caller: Caller, node_id: str) -> None:
        half_collected = self._collector.reconcile()
        unsettled = self._ledger.unsettled()
        for task_id in unsettled:
            TaskDirectory(self.root / task_id).require_known()
        try:
            async with asyncio.TaskGroup() as self._group:
                for task_id in unsettled:
                    self._take_up(task_id)
                for task_id in self._attempts:
                    self._launcher.adopt(TaskDirectory(self.root / task_id))
                self._group.create_task(self._launcher.run())
                self.has_adopted.set()
                self._group.create_task(self._send_reports(caller))
                self._group.create_task(self._collector.run(caller, node_id, half_collected))
                async for assigned in caller.follow(tasks.live_by_node, node_id):
                    self._follow(assigned)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def count_running(self) -> int:
        return sum(attempt.is_attended for attempt in self._attempts.values())

    async def stop_tasks(self) -> None:
        """Stop every task, start no other, and wait until they have ended."""
        self._accepting = False
        for attempt in self._attempts.values():
            attempt.stop()
        await self._changed.until(lambda: not self._attempts)

    async def await_reports(self, timeout: float) -> None:
        await self._changed.until(lambda: not self._reports, timeout)

    def _follow(self, assigned: dict[str, Task]) -> None:
        """Bring this node in line with the live tasks that the cluster has assigned to it."""
        self._assigned = assigned
        new = [task for task in assigned.values() if task.id not in self._attempts and task.id not in self._ended]
        with self._ledger.together(durably=bool(new)):  # A task that is not known to be settled is settled again.
            self._ledger.give({task.id: task.created_at for task in new})
            self._settle()
        for task in new:
            self._take_up(task.id)
        for task_id, attempt in self._attempts.items():
            wanted = assigned.get(task_id)
            if wanted is None or wanted.stop or not self._accepting:
                attempt.stop()
            if wanted:
                attempt.assign(wanted)

    def _settle(self) -> None:
        if self._assigned is not None and (settled := self._ended - self._assigned.keys()):
            self._ledger.settle(settled, time.time())
            self._ended -= settled

    def _take_up(self, task_id: str) -> None:
        """A task that has ended here is never started again, whatever the cluster's copy says: that is told again."""
        if (row := self._ledger.row(task_id)) and row.ending:
            self._ended.add(task_id)
            self._report(row.ending)
        else:
            directory = TaskDirectory(self.root / task_id)
            self._attempts[task_id] = Attempt(
                directory, self._launcher.prepare, self._spawner, self._report, self._launcher.escorting
            )
            self._group.create_task(self._see_through(task_id, directory))

    async def _see_through(self, task_id: str, directory: TaskDirectory) -> None:
        ending = await self._attempts[task_id].run()
        has_files = await self.archive.secure_files(task_id)
        del self._attempts[task_id]
        ending = self._launcher.conclude(directory, ending)
        self._ended.add(task_id)
        rest = directory.rest()
        with self._ledger.together(durably=rest is None):  # Otherwise its supervisor has synced how it ended.
            self._ledger.end(ending, has_stdout=bool(rest and rest.sizes["stdout"]), has_files=has_files)
            self._settle()
        self._report(ending)

    def _report(self, report: Report) -> None:
        logger.info(
            "a task changed state",
            task=report.task,
            state=str(report.state),
            reason=report.reason,
            healthy=report.vitals and report.vitals.healthy,
        )
        self._reports[report.task] = report
        self._changed.fire()

    async def _send_reports(self, caller: Caller) -> None:
        while True:
            await self._changed.until(lambda: self._reports)
            batch = tuple(islice(self._reports.values(), _REPORTS_AT_ONCE))
            await insist(partial(caller.request, ReportTasks(batch)))
            for report in batch:
                if self._reports[report.task] is report:
                    del self._reports[report.task]
            self._changed.fire()

"""Runs the tasks that name this node, and reports what becomes of them."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from raftctl.runner.gc import GarbageCollector, TaskRetention
from raftctl.runner.launcher import Launcher
from raftctl.runner.output.server import OutputServer
from raftctl.runner.spawner import Spawner
from raftctl.runner.state import StateStore
from raftctl.runner.task import TaskRunner
from raftctl.runner.task_directory import TaskDirectory
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.model.jobs import tasks
from statemachine.model.jobs.tasks import Report, Task
from statemachine.protocol.requests.cluster import ReportTasks
from statemachine.replica.api.connection_limits import max_tasks
from statemachine.runtime.concurrency import Signal

_REPORTS_AT_ONCE = 128
_SETTLE_DELAY = 0.05
"""How long settling waits to share the transaction of the next task, which often follows."""


class _Ending(NamedTuple):
    report: Report
    has_stdout: bool
    has_files: bool
    is_synced: bool
    """Its supervisor has synced how it ended, so the ledger need not."""


class Runner:
    def __init__(
        self, root: Path, store: StateStore, spawner: Spawner, launcher: Launcher, retention: TaskRetention
    ) -> None:
        self.root, self._store, self._spawner, self._launcher = root, store, spawner, launcher
        self.output = OutputServer(root, store)
        self._collector = GarbageCollector(root, store, retention)
        self._attempts: dict[str, TaskRunner] = {}
        """The tasks that have not ended here."""
        self._endings: dict[str, _Ending] = {}
        """Those that have, and that the ledger has yet to record."""
        self._ended: set[str] = set()
        """Those that it has recorded, while the cluster may still count them as live."""
        self._assigned: dict[str, Task] | None = None
        """None until the cluster has said."""
        self._reports: dict[str, Report] = {}
        self._changed = Signal()
        self._has_news = asyncio.Event()
        """There may be something to write to the ledger."""
        self._accepting = True
        self.has_adopted = asyncio.Event()
        self.waiting = 0
        """How many assigned tasks wait until there are descriptors for them."""

    async def run(self, caller: Caller, node_id: str) -> None:
        half_collected = await self._store.run(self._collector.reconcile)
        unsettled = await self._store.run(lambda: self._recorded_endings(self._store.unsettled()))
        for task_id in unsettled:
            TaskDirectory(self.root / task_id).require_known()
        try:
            async with asyncio.TaskGroup() as self._group:
                for task_id, ending in unsettled.items():
                    self._take_up(task_id, ending)
                for task_id in self._attempts:
                    self._launcher.adopt(TaskDirectory(self.root / task_id))
                self._group.create_task(self._launcher.run())
                self.has_adopted.set()
                self._group.create_task(self._keep_ledger())
                self._group.create_task(self._send_reports(caller))
                self._group.create_task(self._collector.run(caller, node_id, half_collected))
                async for assigned in caller.follow(tasks.live_by_node, node_id):
                    self._follow(assigned)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def count_running(self) -> int:
        return sum(attempt.is_connected for attempt in self._attempts.values())

    async def stop_tasks(self) -> None:
        """Stop every task, start no other, and wait until they have ended."""
        self._accepting = False
        for attempt in self._attempts.values():
            attempt.stop()
        await self._changed.until(lambda: not self._attempts and not self._endings)

    async def await_reports(self, timeout: float) -> None:
        await self._changed.until(lambda: not self._reports, timeout)

    def _follow(self, assigned: dict[str, Task]) -> None:
        """Bring this node in line with the live tasks that the cluster has assigned to it."""
        self._assigned = assigned
        self._has_news.set()
        for task_id in self._attempts:
            self._steer(task_id)

    def _steer(self, task_id: str) -> None:
        """Tell an attempt what the cluster wants of it."""
        attempt, wanted = self._attempts[task_id], (self._assigned or {}).get(task_id)
        if wanted is None or wanted.stop or not self._accepting:
            attempt.stop()
        if wanted:
            attempt.assign(wanted)

    async def _keep_ledger(self) -> None:
        """A task is recorded before it starts, and its ending before that is reported. All that waits shares a sync."""
        loop = asyncio.get_running_loop()
        settle_at: float | None = None
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(settle_at):
                    await self._has_news.wait()
            is_settling_due = not self._has_news.is_set()
            self._has_news.clear()
            assigned, endings = self._assigned, dict(self._endings)
            known = self._attempts.keys() | endings.keys() | self._ended
            new = self._admit([task for task in (assigned or {}).values() if task.id not in known])
            settled = set() if assigned is None else (self._ended | endings.keys()) - assigned.keys()
            if not (new or endings or (settled and is_settling_due)):
                settle_at = (settle_at or loop.time() + _SETTLE_DELAY) if settled else None
                continue
            settle_at = None
            given = await self._store.run(self._record, new, list(endings.values()), settled)
            for task_id, ending in endings.items():
                del self._endings[task_id]
                self._ended.add(task_id)
                self._report(ending.report)
            self._ended -= settled
            for task_id, recorded in given.items():
                self._take_up(task_id, recorded)
                if task_id in self._attempts:
                    self._steer(task_id)
                else:  # The cluster may have given it up during the write.
                    self._has_news.set()

    def _admit(self, new: list[Task]) -> dict[str, float]:
        """The tasks that there is room for, with when each was made. One that is to be stopped takes no room."""
        wanted = [task for task in new if not task.stop]
        room = max(0, max_tasks() - len(self._attempts))
        self.waiting = len(wanted[room:])
        return {task.id: task.created_at for task in (*wanted[:room], *(task for task in new if task.stop))}

    def _record(self, new: dict[str, float], endings: list[_Ending], settled: set[str]) -> dict[str, Report | None]:
        """This runs on the ledger's thread. Settling needs no sync, as it is done again after a crash."""
        with self._store.transaction(durably=bool(new) or not all(each.is_synced for each in endings)):
            if new:
                self._store.add(new)
            for ending in endings:
                self._store.end(ending.report, has_stdout=ending.has_stdout, has_files=ending.has_files)
            if settled:
                self._store.settle(settled, time.time())
            return self._recorded_endings(new)

    def _recorded_endings(self, task_ids: Iterable[str]) -> dict[str, Report | None]:
        return {task_id: row.ending if (row := self._store.row(task_id)) else None for task_id in task_ids}

    def _take_up(self, task_id: str, ending: Report | None) -> None:
        """A task that has ended here is never started again, whatever the cluster's copy says: that is told again."""
        if ending:
            self._ended.add(task_id)
            self._report(ending)
        else:
            directory = TaskDirectory(self.root / task_id)
            self._attempts[task_id] = TaskRunner(
                directory, self._launcher.prepare, self._spawner, self._report, self._launcher.while_connected
            )
            self._group.create_task(self._see_through(task_id, directory))

    async def _see_through(self, task_id: str, directory: TaskDirectory) -> None:
        ending = await self._attempts[task_id].run()
        has_files = await self.output.sync_results(task_id)
        ending = await self._launcher.clean_up(directory, ending)
        rest = directory.final_state()
        del self._attempts[task_id]
        self._endings[task_id] = _Ending(ending, bool(rest and rest.sizes["stdout"]), has_files, rest is not None)
        self._has_news.set()

    def _report(self, report: Report) -> None:
        logger.info(
            "a task changed state",
            task=report.task,
            state=str(report.state),
            reason=report.reason,
            healthy=report.health_status and report.health_status.healthy,
        )
        self._reports[report.task] = report
        self._changed.fire()

    async def _send_reports(self, caller: Caller) -> None:
        while True:
            await self._changed.until(lambda: self._reports)
            batch = tuple(islice(self._reports.values(), _REPORTS_AT_ONCE))
            await retry(partial(caller.request, ReportTasks(batch)))
            for report in batch:
                if self._reports[report.task] is report:
                    del self._reports[report.task]
            self._changed.fire()

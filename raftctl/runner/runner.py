"""Runs the tasks that name this node, and reports what becomes of them."""

import asyncio
import contextlib
from functools import partial
from itertools import islice
from pathlib import Path

from loguru import logger

from raftctl.runner.attempt import Attempt
from raftctl.runner.launcher import Launcher
from raftctl.runner.ledger import Ledger
from raftctl.runner.spawner import Spawner
from raftctl.runner.task_directory import TaskDirectory
from statemachine.client.caller import Caller
from statemachine.client.connection import insist
from statemachine.concurrency import Signal
from statemachine.kernel.errors import NotFound, Unavailable
from statemachine.model import tasks
from statemachine.model.tasks import Report, Task
from statemachine.protocol.requests import Output, ReadOutput, ReportTasks

_REPORTS_AT_ONCE = 128
_OUTPUT_CHUNK = 2**20
_FOLLOW_POLLS, _FOLLOW_PAUSE = 20, 0.025


class Runner:
    def __init__(
        self, caller: Caller, node_id: str, node_name: str, root: Path, ledger: Ledger, spawner: Spawner
    ) -> None:
        self._caller, self._node_id, self.root, self._ledger, self._spawner = caller, node_id, root, ledger, spawner
        self._launcher = Launcher(caller, node_name)
        self._attempts: dict[str, Attempt] = {}
        """The tasks that have not ended here."""
        self._ended: set[str] = set()
        """Those that have, while the cluster may still count them as live."""
        self._assigned: dict[str, Task] = {}
        self._reports: dict[str, Report] = {}
        self._changed = Signal()
        self._accepting = True

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._group:
                for task_id in self._ledger.unsettled():
                    self._take_up(task_id)
                self._group.create_task(self._send_reports())
                while True:
                    with contextlib.suppress(Unavailable):
                        async for assigned in self._caller.watch(tasks.live_by_node, self._node_id):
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

    async def read_output(self, request: ReadOutput) -> Output:
        if request.task not in self._assigned and not self._ledger.knows(request.task):
            raise NotFound("its node has no record of it")
        directory = TaskDirectory(self.root / request.task)
        for polls_left in reversed(range(_FOLLOW_POLLS if request.wait else 1)):
            over = self._ledger.ending(request.task) is not None
            data = directory.read(request.stream, max(0, request.offset), _OUTPUT_CHUNK)
            if data or over or not polls_left:
                break
            await asyncio.sleep(_FOLLOW_PAUSE)
        result = directory.result() if over else None
        return Output(data, over and len(data) < _OUTPUT_CHUNK, bool(result and request.stream in result.cut))

    def _follow(self, assigned: dict[str, Task]) -> None:
        """Bring this node in line with the live tasks that the cluster has assigned to it."""
        self._assigned = assigned
        new = [task_id for task_id in assigned if task_id not in self._attempts and task_id not in self._ended]
        settled = self._ended - assigned.keys()
        self._ledger.update(given=new, settled=settled)
        self._ended -= settled
        for task_id in new:
            self._take_up(task_id)
        for task_id, attempt in self._attempts.items():
            task = assigned.get(task_id)
            if task is None or task.stop or not self._accepting:
                attempt.stop()
            else:
                attempt.assign(task)

    def _take_up(self, task_id: str) -> None:
        if ending := self._ledger.ending(task_id):
            self._ended.add(task_id)
            self._report(ending)
        else:
            directory = TaskDirectory(self.root / task_id)
            self._attempts[task_id] = Attempt(task_id, directory, self._launcher, self._spawner, self._report)
            self._group.create_task(self._see_through(task_id))

    async def _see_through(self, task_id: str) -> None:
        ending = await self._attempts[task_id].run()
        self._ledger.update(ended=[ending])
        del self._attempts[task_id]
        self._ended.add(task_id)
        self._report(ending)

    def _report(self, report: Report) -> None:
        logger.info("a task changed state", task=report.task, state=str(report.state), reason=report.reason)
        self._reports[report.task] = report
        self._changed.fire()

    async def _send_reports(self) -> None:
        while True:
            await self._changed.until(lambda: self._reports)
            batch = tuple(islice(self._reports.values(), _REPORTS_AT_ONCE))
            await insist(partial(self._caller.request, ReportTasks(batch)))
            for report in batch:
                if self._reports[report.task] is report:
                    del self._reports[report.task]
            self._changed.fire()

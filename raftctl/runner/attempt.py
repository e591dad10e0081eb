"""One task on this node, from wherever a restart left it until its ending is known."""

import asyncio
import contextlib
import signal
from collections.abc import Callable

import msgspec

from raftctl.runner import supervisor
from raftctl.runner.launcher import Launcher
from raftctl.runner.spawner import Spawner
from raftctl.runner.task_directory import Result, TaskDirectory
from statemachine.concurrency import Signal, running
from statemachine.kernel.errors import Rejected
from statemachine.model.tasks import Report, Task, TaskState
from transports import unix

_SPAWN_TRIES = 3
_RECONNECT_PAUSE = 0.002


class _Greeting(msgspec.Struct):
    version: int
    task: str
    pid: int


class Attempt:
    def __init__(
        self,
        task_id: str,
        directory: TaskDirectory,
        launcher: Launcher,
        spawner: Spawner,
        report: Callable[[Report], None],
    ) -> None:
        self._id, self._directory, self._launcher, self._spawner, self._report = (
            task_id,
            directory,
            launcher,
            spawner,
            report,
        )
        self._assigned: Task | None = None
        self._stopping = False
        self._told = Signal()
        self._pid: int | None = None
        self.is_attended = False
        """Its supervisor has answered, and is still there."""

    def assign(self, task: Task) -> None:
        """The cluster wants this task run here. Without that, one that was never claimed is not started."""
        self._assigned = task
        self._told.fire()

    def stop(self) -> None:
        self._stopping = True
        self._told.fire()

    async def run(self) -> Report:
        try:
            return await self._run()
        except (OSError, Rejected) as error:
            if self._directory.is_claimed():
                raise
            return Report(self._id, TaskState.FAILED, reason=f"cannot prepare the task: {error}"[:500])

    async def _run(self) -> Report:
        tries = 0
        while True:
            with self._directory.lock() as lock:
                if lock is not None:
                    if self._directory.is_claimed():
                        return self._ending(self._directory.result())
                    if tries == _SPAWN_TRIES:
                        raise OSError(self._directory.crash() or "its supervisor did not start")
                    if ending := await self._spawn(lock):
                        return ending
                    tries += 1
            await self._attend()
            self.is_attended = False
            if result := self._directory.result():
                return self._ending(result)
            await asyncio.sleep(_RECONNECT_PAUSE)

    async def _spawn(self, lock: int) -> Report | None:
        """Start a supervisor, or else return how the task has ended without one."""
        await self._told.until(lambda: self._assigned or self._stopping)
        task = self._assigned
        if task and task.state is TaskState.RUNNING:
            return Report(self._id, TaskState.LOST, reason="it was started, but its node has no record of that")
        if task and not self._stopping:
            await self._launcher.prepare(task, self._directory)
        if self._stopping:
            return Report(self._id, TaskState.STOPPED, reason="stopped before it started")
        with unix.bind(self._directory.socket) as listener, contextlib.suppress(ConnectionError):
            await self._spawner.spawn(self._directory.path, lock, listener)
        return None

    async def _attend(self) -> None:
        """Stay connected to the supervisor until it exits. Signals go through it, and never to a process ID."""
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            reader, writer = await asyncio.open_unix_connection(sock=unix.connect(self._directory.socket))
            with contextlib.closing(writer):
                greeting = msgspec.json.decode(await reader.readline(), type=_Greeting)
                if (greeting.version, greeting.task) == (supervisor.VERSION, self._id):
                    self._pid, self.is_attended = greeting.pid, True
                    self._report(Report(self._id, TaskState.RUNNING, greeting.pid))
                async with running(self._pass_on_stop(writer)):
                    await reader.read(1)

    async def _pass_on_stop(self, writer: asyncio.StreamWriter) -> None:
        await self._told.until(lambda: self._stopping)
        writer.write(supervisor.STOP)

    def _ending(self, result: Result | None) -> Report:
        if result is None:
            cause = self._directory.crash() or "it was killed, or the machine restarted"
            return Report(self._id, TaskState.LOST, self._pid, reason=f"its supervisor left no result: {cause}")
        if result.ending == "stopped":
            state = TaskState.STOPPED
        else:
            state = TaskState.FAILED if result.exit_code or result.ending else TaskState.SUCCEEDED
        reason = result.error or result.ending or _explain(result.exit_code)
        return Report(self._id, state, result.pid, result.exit_code, reason)


def _explain(exit_code: int) -> str | None:
    if exit_code - 128 in tuple(signal.Signals):
        return f"exit code {exit_code} ({signal.Signals(exit_code - 128).name})"
    return f"exit code {exit_code}" if exit_code else None

"""One task on this node, from wherever a restart left it until its ending is known."""

import asyncio
import contextlib
import signal
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from loguru import logger
from msgspec.structs import replace

from raftctl.runner.errors import is_out_of_space
from raftctl.runner.health.monitor import HealthMonitor
from raftctl.runner.linux import processes, strays
from raftctl.runner.space_monitor import ADMISSION_TIMEOUT, OutOfSpace
from raftctl.runner.spawner import Spawner
from raftctl.runner.supervisor import client, protocol
from raftctl.runner.task_directory import Exit, FinalState, Launch, TaskDirectory
from statemachine.kernel.errors import Denied, Error, Rejected, Removed, StorageError
from statemachine.model.jobs.tasks import HealthStatus, Report, Task, TaskState
from statemachine.model.jobs.why import format_size
from statemachine.runtime.backoff import Backoff
from statemachine.runtime.concurrency import Signal, off_loop, race, running
from transports import unix

WhileConnected = Callable[[TaskDirectory, client.SupervisorConnection], contextlib.AbstractAsyncContextManager[None]]
_SPAWN_TRIES = 3
_RECONNECT_PAUSE, _FULL_PAUSE = 0.002, 0.25
_LOSSES = {
    protocol.FENCED: "its lease could not be renewed",
    protocol.TERMINATED: "its supervisor got SIGTERM, as when the machine shuts down",
}
_NODE_OUT_OF_MEMORY = "out of memory: the kernel killed it, because its node had none left"


class TaskRunner:
    def __init__(
        self,
        directory: TaskDirectory,
        prepare: Callable[[Task, TaskDirectory], Coroutine[Any, Any, None]],
        spawner: Spawner,
        report: Callable[[Report], None],
        while_connected: WhileConnected = lambda *_: contextlib.nullcontext(),
    ) -> None:
        self._while_connected = while_connected
        self._id, self._directory = directory.path.name, directory
        self._prepare, self._spawner, self._report = prepare, spawner, report
        self._assigned: Task | None = None
        self._stopping = False
        self._preparing: asyncio.Timeout | None = None
        self._told = Signal()
        self._pid: int | None = None
        self._spawns = 0
        self._sickness: str | None = None
        """Why this node has stopped it, for a service's task that stayed unhealthy."""
        self.is_connected = False
        """Its supervisor has proved itself, and is still there."""

    def assign(self, task: Task) -> None:
        """The cluster wants this task run here. Without that, one that was never claimed is not started."""
        self._assigned = task
        self._told.fire()

    def stop(self) -> None:
        if self._preparing and not self._stopping:
            self._preparing.reschedule(0)
        self._stopping = True
        self._told.fire()

    async def run(self) -> Report:
        why_lost = None
        try:
            if unstarted := await self._see_through_full_disk():
                return unstarted
        except OutOfSpace as shortage:
            return Report(self._id, TaskState.LOST, reason=f"its node was out of disk space: {shortage}")
        except client.UnknownSupervisor as stranger:
            why_lost = f"its supervisor could not be adopted: {stranger}"
            self._directory.disown()
        except (OSError, Rejected) as error:
            if self._directory.is_claimed():
                raise
            if not self._is_wiped():
                cause = getattr(error, "strerror", None) or error
                return Report(self._id, TaskState.FAILED, reason=f"cannot prepare the task: {cause}")
        if self._is_wiped():
            why_lost = "its directory on the node was deleted while it ran"
        if not self._directory.final_state() and (launch := self._directory.launch()):
            await off_loop(strays.kill, launch)  # Before it is reported lost, and so before it can be replaced.
        ending = final_report(self._directory, self._pid, why_lost)
        return replace(ending, state=TaskState.FAILED, reason=self._sickness) if self._sickness else ending

    def _is_wiped(self) -> bool:
        """Its claim was deleted, perhaps by its own payload, so that it only looks as if it had never started."""
        may_have_started = self._pid is not None or (self._spawns > 0 and not self._directory.is_prepared())
        return may_have_started and not self._directory.is_claimed()

    async def _see_through_full_disk(self) -> Report | None:
        """The task's directory and socket need some space too."""
        deadline = asyncio.get_running_loop().time() + ADMISSION_TIMEOUT
        while True:
            try:
                return await self._see_supervisor_through()
            except OSError as error:
                if not is_out_of_space(error) or self._directory.is_claimed():
                    raise
                if asyncio.get_running_loop().time() > deadline:
                    raise OutOfSpace(error.strerror) from None
            await asyncio.sleep(_FULL_PAUSE)

    async def _see_supervisor_through(self) -> Report | None:
        """Returns once there is no supervisor any more, or with how the task has ended without one."""
        directory, loop = self._directory, asyncio.get_running_loop()
        directory.path.mkdir(mode=0o700, exist_ok=True)
        seen_at = loop.time()
        while not directory.final_state():
            with directory.lock() as lock:
                if lock is not None:
                    if directory.is_claimed() or self._is_wiped():
                        return None
                    if self._spawns == _SPAWN_TRIES:
                        raise OSError(directory.crash() or "its supervisor did not start")
                    if ending := await self._spawn(lock):
                        return ending
                    self._spawns, seen_at = self._spawns + 1, loop.time()
            try:
                await self._attend()
                seen_at = loop.time()
            except OSError:  # One that is exiting closes its socket a moment before its lock.
                if loop.time() - seen_at > client.TIMEOUT and directory.is_locked() and not directory.final_state():
                    raise client.UnknownSupervisor("nothing answers at its socket") from None
                await asyncio.sleep(_RECONNECT_PAUSE)
        return None

    async def _spawn(self, lock: int) -> Report | None:
        """Start a supervisor, or else return how the task has ended without one."""
        await self._told.until(lambda: self._assigned or self._stopping)
        task = self._assigned
        if task and task.state is TaskState.RUNNING:
            return Report(self._id, TaskState.LOST, reason="it was started, but its node has no record of that")
        if task and not self._stopping:
            processes.require_pidfds()
            await self._prepare_unless_stopped(task)
        if self._stopping:
            return Report(self._id, TaskState.STOPPED, reason="stopped before it started")
        with unix.bind(self._directory.socket) as listener, contextlib.suppress(ConnectionError):
            await self._spawner.spawn(self._directory.path, lock, listener)
        return None

    async def _prepare_unless_stopped(self, task: Task) -> None:
        """A pull may take long. The timeout is only a scope for `stop` to cancel."""
        try:
            async with asyncio.timeout(None) as self._preparing:
                await self._prepare_with_retries(task)
        except TimeoutError:
            if not self._stopping:
                raise
        finally:
            self._preparing = None

    async def _prepare_with_retries(self, task: Task) -> None:
        """An error that is about this node's place in the cluster, or about its gateway, says nothing of the task.

        If the node is denied because the task is no longer live, the cluster is about to have it stopped.
        """
        for pause in Backoff():
            try:
                await self._prepare(task, self._directory)
                return
            except (Removed, StorageError):  # The daemon stops with these.
                raise
            except Error as error:
                if isinstance(error, Rejected) and not isinstance(error, Denied):
                    raise
                logger.warning("cannot prepare a task yet", task=self._id, cause=str(error))
            await asyncio.sleep(pause)

    def _warden(self, launch: Launch) -> HealthMonitor | None:
        if launch.serving is None or self._pid is None:
            return None
        return HealthMonitor(
            self._directory,
            launch,
            self._pid,
            lambda: self._assigned.health_status if self._assigned else None,
            partial(self._report_running, launch),
        )

    def _report_running(self, launch: Launch, health_status: HealthStatus | None = None) -> None:
        ip = launch.container.ip if launch.container else None
        self._report(Report(self._id, TaskState.RUNNING, self._pid, health_status=health_status, ip=ip))

    async def _await_stop(self) -> None:
        await self._told.until(lambda: self._stopping)

    async def _attend(self) -> None:
        """Stay connected to the supervisor until it exits."""

        async def pass_on_stop() -> None:
            try:
                if warden := self._warden(connection.launch):
                    self._sickness = await race(warden.watch(), self._await_stop())
                    await warden.withdraw()
                else:
                    await self._await_stop()
            except Exception as error:  # Nothing else would check it, or ever stop it.
                logger.exception("cannot look after a task, so it is stopped", task=self._id)
                if not (self._stopping or self._sickness):
                    self._sickness = f"its node cannot check its health: {error!r}"
            connection.stop()

        async with client.connect(self._directory) as connection, self._while_connected(self._directory, connection):
            self._pid, self.is_connected = connection.pid, True
            if connection.pid:
                self._report_running(connection.launch)
            async with running(pass_on_stop()):
                await connection.wait()
            self.is_connected = False


class SharedOomKills:
    """Gives each kill on a shared counter to one task, so that a plain SIGKILL soon after is not taken for another."""

    def __init__(self) -> None:
        self._explained: deque[tuple[str | None, int]] = deque(maxlen=1024)

    def explain(self, directory: TaskDirectory, ending: Report) -> Report:
        if ending.exit_code == 128 + signal.SIGKILL and (exit_ := directory.exit()) and (launch := directory.launch()):
            before, after = exit_.shared_oom_kills
            for number in range(after, before, -1):
                if (launch.shared_oom_counter, number) not in self._explained:
                    self._explained.append((launch.shared_oom_counter, number))
                    return replace(ending, reason=_NODE_OUT_OF_MEMORY)
        return ending


def final_report(directory: TaskDirectory, pid: int | None, why_lost: str | None = None) -> Report:
    task, exit_, launch = directory.path.name, directory.exit(), directory.launch()
    if exit_ is None or exit_.ending == protocol.DISOWNED:
        cause = directory.crash() or "it was killed, or the machine restarted"
        return Report(task, TaskState.LOST, pid, reason=why_lost or f"its supervisor left no result: {cause}")
    if exit_.ending in _LOSSES:
        return Report(task, TaskState.LOST, exit_.pid, reason=f"it was stopped, because {_LOSSES[exit_.ending]}")
    if exit_.ending == protocol.STOPPED:
        state = TaskState.STOPPED
    else:
        state = TaskState.FAILED if exit_.exit_code or exit_.ending or exit_.error else TaskState.SUCCEEDED
    reason = exit_.error or _explain(exit_, launch)
    notes = _notes(exit_, directory.final_state(), launch)
    return Report(task, state, exit_.pid, exit_.exit_code, reason, exit_.started_at, exit_.ended_at, notes)


def _explain(exit_: Exit, launch: Launch | None) -> str | None:
    if exit_.ending == protocol.FILLED_DISK:
        return "out of disk space: it was filling its node's disk"
    if exit_.ending == protocol.OVER_DISK_LIMIT and launch and launch.storage:
        return f"out of disk space: it passed its limit of {format_size(launch.storage.limit)}"
    if exit_.ending or not (code := exit_.exit_code):
        return exit_.ending
    if exit_.oom_kills and launch and launch.memory_limit:
        return f"out of memory: killed at its limit of {launch.memory_limit / 2**20:.4g} MiB"
    if exit_.oom_kills:
        return _NODE_OUT_OF_MEMORY
    if exit_.reported_no_space:
        return f"out of disk space: it said that no space was left, and ended with exit code {code}"
    if code - 128 in tuple(signal.Signals):
        return f"exit code {code} ({signal.Signals(code - 128).name})"
    return f"exit code {code}"


def _notes(exit_: Exit, rest: FinalState | None, launch: Launch | None) -> tuple[str, ...]:
    notes = []
    if launch and launch.unenforced:
        notes.append(f"its node could not enforce its limits of {', '.join(launch.unenforced)}")
    if exit_.oom_kills and not exit_.exit_code:
        notes.append(f"{exit_.oom_kills} of its processes ran out of memory, and were killed")
    if exit_.files_deleted:
        notes.append("its working files were deleted, and all but the end of any long output")
    if rest is None:
        return (
            *notes,
            "its supervisor was killed after the payload had ended, so the end of its output may be missing",
        )
    if rest.left_behind:
        notes.append(f"it left {rest.left_behind} process{'es' * (rest.left_behind > 1)} behind, to be stopped")
    for name, times in rest.restarts.items():
        notes.append(f"sidecar {name} failed, and was restarted {'once' if times == 1 else f'{times} times'}")
    return tuple(notes)

"""Looks after a service's running task: checks its health, and lets its connections end before it is stopped."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from raftctl.runner.health import checks
from raftctl.runner.task_directory import Launch, TaskDirectory
from statemachine.model.jobs.tasks import HealthStatus
from statemachine.runtime.concurrency import off_loop
from transports.address import Address

STAYED_UP = 1.0
"""With no check, a task is healthy when it has run for this long."""
SETTLING = 1.0
"""From when a task has left the list, the time that the nodes and clients get to hear of it."""
_FIRST_PAUSE, _POLL = 0.05, 0.1
_REPEAT = 5.0
"""The least time between two reports that say no more than another complaint, or the same again."""
_UNLISTING_TIMEOUT = 2.0
_OPEN = {"01", "03", "08"}  # ESTABLISHED, SYN_RECV and CLOSE_WAIT


class HealthMonitor:
    """`known` gives what the cluster has of the task's health."""

    def __init__(
        self,
        directory: TaskDirectory,
        launch: Launch,
        pid: int,
        known: Callable[[], HealthStatus | None],
        report: Callable[[HealthStatus], None],
    ) -> None:
        assert launch.serving is not None
        self._directory, self._launch, self._serving, self._pid = directory, launch, launch.serving, pid
        self._known, self._report = known, report
        supervisor, container = directory.supervisor(), launch.container
        outer = inner = dict(zip(launch.serving.ports, supervisor.ports if supervisor else [], strict=False))
        host, self._local_host = launch.serving.host, launch.serving.local_host
        if container:
            inner = {name: to or port for (name, port), to in zip(outer.items(), container.targets, strict=False)}
            host, outer = (host, outer) if container.is_forwarded else (container.ip, inner)
            self._local_host = container.ip
        self._ports = inner
        self._vitals = HealthStatus(False, tuple((name, Address(host, port)) for name, port in outer.items()))
        self._told: tuple[bool | None, float] = None, float("-inf")
        self._loop = asyncio.get_running_loop()

    async def watch(self) -> str:
        """Returns why the task is to be restarted, once it has been unhealthy for too long."""
        health, now = self._serving.health, self._loop.time
        doubt = health.interval * (health.failures - 1)
        failures, pause, complain_at, give_up_at = 0, _FIRST_PAUSE, now() + doubt, now() + self._serving.start_timeout
        if not (health.port or health.command):
            await asyncio.sleep(STAYED_UP)
        while True:
            last_error = await self._check()
            failures = failures + 1 if last_error else 0
            if last_error is None:
                self._tell(True, None)
                give_up_at, pause = now() + health.interval + doubt + health.restart_after, health.interval
            elif failures >= health.failures and now() >= complain_at:  # One that is starting is checked more often.
                self._tell(False, last_error)
                if now() >= give_up_at:
                    return f"unhealthy: {last_error}"
            await asyncio.sleep(pause)
            pause = min(1.3 * pause, health.interval)

    async def withdraw(self) -> None:
        """Return once it is off the list, and has no connection left or has had its grace period to end them."""
        if not self._ports or not (self._vitals.healthy or self._is_listed()):
            return
        self._tell(False, "it is stopping")
        await self._poll(self._is_listed, _UNLISTING_TIMEOUT)
        await asyncio.sleep(SETTLING)
        await self._poll(lambda: _has_connections(self._pid, set(self._ports.values())), self._launch.grace)

    async def _check(self) -> str | None:
        health = self._serving.health
        if health.port:
            return await checks.check_port(Address(self._local_host, self._ports[health.port]), health)
        if not health.command:
            return None
        launch = self._launch
        if launch.container:
            return await checks.check_in_container(launch, self._pid, self._directory.path, health)
        env = launch.env | dict(zip(launch.ports, map(str, self._ports.values()), strict=False))
        return await checks.check_command(launch, env, self._directory.work, health)

    def _tell(self, healthy: bool, last_error: str | None) -> None:
        """It goes by the cluster's copy, so a report that was overtaken by an older one is made again."""
        self._vitals = replace(self._vitals, healthy=healthy, last_error=last_error)
        last_said, said_at = self._told
        if healthy != last_said or (self._known() != self._vitals and self._loop.time() - said_at >= _REPEAT):
            self._told = healthy, self._loop.time()
            self._report(self._vitals)

    def _is_listed(self) -> bool:
        return bool((known := self._known()) and known.healthy)

    async def _poll(self, is_pending: Callable[[], bool], timeout: float) -> None:
        deadline = self._loop.time() + timeout
        while self._loop.time() < deadline and await off_loop(is_pending):
            await asyncio.sleep(_POLL)


def _has_connections(pid: int, ports: set[int]) -> bool:
    """Whether they came through a published port or not. They are looked for in that process's namespace."""
    for table in (f"/proc/{pid}/net/tcp", f"/proc/{pid}/net/tcp6"):
        with contextlib.suppress(OSError):
            for row in map(str.split, Path(table).read_text().splitlines()[1:]):
                if row[3] in _OPEN and int(row[1].rpartition(":")[2], 16) in ports:
                    return True
    return False

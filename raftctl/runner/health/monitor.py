"""Checks the health of a service's running task, and drains its connections before it is stopped."""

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

MIN_UPTIME = 1.0
"""The seconds that a task with no health check must run before it counts as healthy."""
PROPAGATION_DELAY = 1.0
"""The time that proxies and clients get to notice that a task is no longer one of its service's endpoints."""
_FIRST_PAUSE, _POLL = 0.05, 0.1
_REPEAT_INTERVAL = 5.0
"""The least time between two reports that do not change whether the task is healthy."""
_DEREGISTER_TIMEOUT = 2.0
_OPEN = {"01", "03", "08"}  # ESTABLISHED, SYN_RECV and CLOSE_WAIT


class HealthMonitor:
    """Runs one task's health checks, and reports the results to the cluster.

    `cluster_status` returns the task's health as the cluster has recorded it.
    """

    def __init__(
        self,
        directory: TaskDirectory,
        launch: Launch,
        pid: int,
        cluster_status: Callable[[], HealthStatus | None],
        report: Callable[[HealthStatus], None],
    ) -> None:
        assert launch.serving is not None
        self._directory, self._launch, self._serving, self._pid = directory, launch, launch.serving, pid
        self._cluster_status, self._report = cluster_status, report
        supervisor, container = directory.supervisor(), launch.container
        outer = inner = dict(zip(launch.serving.ports, supervisor.ports if supervisor else [], strict=False))
        host, self._local_host = launch.serving.host, launch.serving.local_host
        if container:
            inner = {name: to or port for (name, port), to in zip(outer.items(), container.targets, strict=False)}
            host, outer = (host, outer) if container.is_forwarded else (container.ip, inner)
            self._local_host = container.ip
        self._ports = inner
        self._status = HealthStatus(False, tuple((name, Address(host, port)) for name, port in outer.items()))
        self._last_report: tuple[bool | None, float] = None, float("-inf")
        self._loop = asyncio.get_running_loop()

    async def watch(self) -> str:
        """Check the task until it has been unhealthy for too long, and return the reason to restart it."""
        health, now = self._serving.health, self._loop.time
        tolerance = health.interval * (health.failures - 1)
        failures, pause = 0, _FIRST_PAUSE
        report_from, give_up_at = now() + tolerance, now() + self._serving.start_timeout
        if not (health.port or health.command):
            await asyncio.sleep(MIN_UPTIME)
        while True:
            last_error = await self._check()
            failures = failures + 1 if last_error else 0
            if last_error is None:
                self._set_health(True, None)
                give_up_at, pause = now() + health.interval + tolerance + health.restart_after, health.interval
            elif failures >= health.failures and now() >= report_from:  # A starting task is checked more often.
                self._set_health(False, last_error)
                if now() >= give_up_at:
                    return f"unhealthy: {last_error}"
            await asyncio.sleep(pause)
            pause = min(1.3 * pause, health.interval)

    async def drain(self) -> None:
        """Take the task out of its service's endpoints, and wait until its connections end or its grace period does."""
        if not self._ports or not (self._status.healthy or self._is_listed()):
            return
        self._set_health(False, "it is stopping")
        await self._poll(self._is_listed, _DEREGISTER_TIMEOUT)
        await asyncio.sleep(PROPAGATION_DELAY)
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

    def _set_health(self, healthy: bool, last_error: str | None) -> None:
        """Report the task's health if it has changed, or if the cluster's copy differs from it.

        Comparing with the cluster's copy repeats a report that an older one has overwritten.
        """
        self._status = replace(self._status, healthy=healthy, last_error=last_error)
        last_healthy, reported_at = self._last_report
        may_repeat = self._loop.time() - reported_at >= _REPEAT_INTERVAL
        if healthy != last_healthy or (may_repeat and self._cluster_status() != self._status):
            self._last_report = healthy, self._loop.time()
            self._report(self._status)

    def _is_listed(self) -> bool:
        return bool((known := self._cluster_status()) and known.healthy)

    async def _poll(self, is_pending: Callable[[], bool], timeout: float) -> None:
        deadline = self._loop.time() + timeout
        while self._loop.time() < deadline and await off_loop(is_pending):
            await asyncio.sleep(_POLL)


def _has_connections(pid: int, ports: set[int]) -> bool:
    """Return whether any TCP connection is open on these ports, in the network namespace of this process."""
    for table in (f"/proc/{pid}/net/tcp", f"/proc/{pid}/net/tcp6"):
        with contextlib.suppress(OSError):
            for row in map(str.split, Path(table).read_text().splitlines()[1:]):
                if row[3] in _OPEN and int(row[1].rpartition(":")[2], 16) in ports:
                    return True
    return False

"""Tracks what this node offers, and which of its tasks hold each GPU and counted resource.

The cluster frees a task's devices when it gives the task up as lost, or is restored from a backup. The task's processes
may still be running then, and are stopped only once the node is back in touch. So a task starts only when no other task
here holds its devices. Each task's `launch` file lists what it holds, so that this survives a restart of the daemon.
"""

import asyncio
from collections.abc import Callable, Mapping

from loguru import logger
from msgspec.structs import replace

from raftctl.runner.devices import nvidia
from raftctl.runner.drivers.programs import Programs
from raftctl.runner.errors import GpuWithdrawn
from statemachine.model import devices
from statemachine.model.devices import Counts, Devices, Gpu
from statemachine.model.jobs.spec import JobSpec
from statemachine.protocol.types import HealthCheck
from statemachine.runtime.backoff import Backoff
from statemachine.runtime.concurrency import Signal

_START_TIMEOUT = 5.0


class NodeDevices:
    """This node's GPUs and counted resources. `can_be_granted` says whether the cluster knows of devices yet."""

    def __init__(
        self,
        programs: Programs,
        wanted: nvidia.Wanted,
        counted: Mapping[str, int] | None = None,
        can_be_granted: Callable[[], bool] = lambda: True,
    ) -> None:
        self._programs, self._wanted, self._can_be_granted = programs, wanted, can_be_granted
        self.manages_gpus = wanted != 0 and (wanted is not None or programs.find(nvidia.SMI) is not None)
        """Whether the node may have GPUs to grant, which must be hidden from the tasks that have not asked for any."""
        self._has_searched = not self.manages_gpus
        self.offered = Devices(
            counted=tuple(sorted((name, count) for name, count in (counted or {}).items() if count)),
            problem=None if self._has_searched else f"{nvidia.SMI} has not answered yet",
        )
        self._held: dict[str, tuple[tuple[Gpu, ...], Counts]] = {}
        self._changed = Signal()

    async def run(self) -> None:
        """Look for the GPUs, and look again for as long as some are missing."""
        for pause in Backoff(5.0, 300.0) if self.manages_gpus else ():
            gpus, problem = await nvidia.find(self._programs, self._wanted)
            has_toolkit = bool(gpus and self._programs.find(nvidia.HOOK))
            if self.offered != (found := replace(self.offered, gpus=gpus, has_toolkit=has_toolkit, problem=problem)):
                logger.log("WARNING" if problem else "INFO", "looked for GPUs", found=len(gpus), cause=problem)
            self.offered, self._has_searched = found, True
            self._changed.fire()
            if problem is None:
                break
            await asyncio.sleep(pause)
        await asyncio.Event().wait()

    async def await_search(self) -> None:
        """Wait for the first search, but only briefly, because `nvidia-smi` hangs when the driver does."""
        await self._changed.until(lambda: self._has_searched, _START_TIMEOUT)

    def check(self) -> HealthCheck:
        """Report the GPUs for `raftctl status`. A problem is a failure only if `--gpus` asked for some."""
        count, problem = len(self.offered.gpus), self.offered.problem
        detail = f"{count} offered, because {problem}" if problem else f"{count} offered"
        return HealthCheck("gpus", not (problem and self._wanted), detail)

    def adopt(self, task_id: str, gpus: tuple[Gpu, ...], counted: Counts) -> None:
        """Record what a task of an earlier daemon holds."""
        if gpus or counted:
            self._held[task_id] = gpus, counted

    async def acquire(self, task_id: str, gpus: tuple[Gpu, ...], counted: Counts) -> None:
        """Wait until a task's devices are free here, and hold them for it.

        Raises `GpuWithdrawn` if one of them was granted before a restart, and this node no longer offers it.
        """
        self.release(task_id)
        if gpus:
            await self._changed.until(lambda: self._has_searched)
            if gone := [gpu.name for gpu in gpus if gpu not in self.offered.gpus]:
                raise GpuWithdrawn(f"its node no longer offers GPU {', '.join(gone)}")
        if not self._are_free(gpus, counted):
            logger.info("a task waits for the last holder of its devices to end", task=task_id)
        while not self._are_free(gpus, counted):
            await self._changed.until(lambda: self._are_free(gpus, counted))
        self.adopt(task_id, gpus, counted)

    def gpus_of(self, task_id: str) -> tuple[Gpu, ...]:
        return self._held[task_id][0] if task_id in self._held else ()

    def with_variables(self, task_id: str, spec: JobSpec, variables: dict[str, str]) -> dict[str, str]:
        """Add to a task's variables those that show it its own GPUs, or that hide all if it has asked for none."""
        if gpus := self.gpus_of(task_id):
            return variables | nvidia.process_variables(gpus)
        if self.manages_gpus and self._can_be_granted() and not spec.container:
            return {nvidia.VISIBLE: ""} | variables
        return variables

    def release(self, task_id: str) -> None:
        """Free what a task holds. Call this only when it has no process."""
        if self._held.pop(task_id, None):
            self._changed.fire()

    def _are_free(self, gpus: tuple[Gpu, ...], counted: Counts) -> bool:
        if not (gpus or counted):
            return True
        used: Counts = ()
        for held_gpus, held_counts in self._held.values():
            if any(gpu.overlaps(other) for gpu in gpus for other in held_gpus):
                return False
            used = devices.plus(used, held_counts)
        # Only other holders are waited for, as the node may offer less now than when the task was placed.
        contested = tuple((name, count) for name, count in counted if name in dict(used))
        return devices.first_lacking(contested, devices.minus(self.offered.counted, used)) is None

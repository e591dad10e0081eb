"""Frees the cgroups, network addresses and snapshots of containers that have ended.

A cleanup record is written before any of these is allocated, and deleted after all are freed. So no crash leaks one.
"""

import asyncio
from collections.abc import Awaitable, Callable, Container

from loguru import logger

from raftctl.runner.drivers.containers.cni import Cni
from raftctl.runner.drivers.containers.containerd import Containerd
from raftctl.runner.drivers.containers.paths import ContainerPaths
from raftctl.runner.drivers.programs import ProgramFailed
from raftctl.runner.errors import cause_of
from raftctl.runner.linux import cgroups
from statemachine.kernel.errors import StorageError
from statemachine.node.directory import Document, read_document, write_document
from statemachine.runtime.backoff import Backoff
from statemachine.runtime.concurrency import Signal, off_loop

_AT_ONCE = 4


class CleanupRecord(Document, frozen=True):
    """What is needed to free a container's resources: its CNI configuration and its cgroups."""

    network: str
    cgroups: list[str]


def snapshot_key(task: str) -> str:
    return f"task-{task}"


class ContainerGc:
    """Cleans up after every task that has a cleanup record and is not in `live`."""

    def __init__(self, paths: ContainerPaths, containerd: Containerd, cni: Cni, live: Container[str]) -> None:
        self._folder, self._containerd, self._cni, self._live = paths.persistent / "receipts", containerd, cni, live
        self.wake = Signal()

    def has_cleanup_record(self, task: str) -> bool:
        return (self._folder / task).exists()

    async def create_cleanup_record(self, task: str, record: CleanupRecord) -> None:
        """Durably write a task's cleanup record, after freeing whatever an earlier try to prepare it allocated."""
        await self._clean_up(task)
        self._folder.mkdir(exist_ok=True)
        await off_loop(write_document, self._folder / task, record)

    async def run(self, update_forwards: Callable[[], Awaitable[None]]) -> None:
        """Clean up after tasks as they end. `update_forwards` runs first, so no traffic goes to a freed address."""
        pauses = Backoff()
        while await self.wake.until(self._due):
            try:
                due = self._due()
                await update_forwards()
                await self._clean_up_all(due)
                pauses.reset()
            except (ProgramFailed, OSError, StorageError) as error:
                logger.warning("cannot clean up after a container yet", cause=cause_of(error))
                await asyncio.sleep(next(pauses))

    async def await_done(self, timeout: float) -> None:
        """Wait until there is nothing left to clean up, or until the timeout."""
        await self.wake.until(lambda: not self._due(), timeout)

    def _due(self) -> list[str]:
        return [path.name for path in self._folder.glob("[!.]*") if path.name not in self._live]

    async def _clean_up_all(self, due: list[str]) -> None:
        """Clean up after all of these tasks, even if some fail, and then raise the first error."""
        failures: list[BaseException] = []
        for start in range(0, len(due), _AT_ONCE):
            outcomes = await asyncio.gather(*map(self._clean_up, due[start:][:_AT_ONCE]), return_exceptions=True)
            failures += filter(None, outcomes)
        self.wake.fire()
        if failures:
            raise failures[0]

    async def _clean_up(self, task: str) -> None:
        if record := read_document(self._folder / task, CleanupRecord):
            cgroups.remove(record.cgroups)
            await self._cni.delete(task, record.network)
            await self._containerd.remove_snapshot(snapshot_key(task))
            (self._folder / task).unlink()

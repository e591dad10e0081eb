"""Gives back what containers took. A receipt is stored before anything is taken, so that no crash leaks any of it."""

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
    network: str
    cgroups: list[str]


def snapshot_key(task: str) -> str:
    return f"task-{task}"


class ContainerGc:
    def __init__(self, paths: ContainerPaths, containerd: Containerd, cni: Cni, live: Container[str]) -> None:
        self._folder, self._containerd, self._cni, self._live = paths.persistent / "receipts", containerd, cni, live
        self.wake = Signal()

    def has_cleanup_record(self, task: str) -> bool:
        return (self._folder / task).exists()

    async def create_cleanup_record(self, task: str, record: CleanupRecord) -> None:
        await self._settle(task)
        self._folder.mkdir(exist_ok=True)
        await off_loop(write_document, self._folder / task, record)

    async def run(self, first: Callable[[], Awaitable[None]]) -> None:
        """`first` stops traffic from going to addresses that are about to be given out again."""
        pauses = Backoff()
        while await self.wake.until(self._due):
            try:
                due = self._due()
                await first()
                await self._settle_all(due)
                pauses.reset()
            except (ProgramFailed, OSError, StorageError) as error:
                logger.warning("cannot clear a container away yet", cause=cause_of(error))
                await asyncio.sleep(next(pauses))

    async def await_done(self, timeout: float) -> None:
        await self.wake.until(lambda: not self._due(), timeout)

    def _due(self) -> list[str]:
        return [path.name for path in self._folder.glob("[!.]*") if path.name not in self._live]

    async def _settle_all(self, due: list[str]) -> None:
        """One that fails holds up no other."""
        failures: list[BaseException] = []
        for start in range(0, len(due), _AT_ONCE):
            outcomes = await asyncio.gather(*map(self._settle, due[start:][:_AT_ONCE]), return_exceptions=True)
            failures += filter(None, outcomes)
        self.wake.fire()
        if failures:
            raise failures[0]

    async def _settle(self, task: str) -> None:
        if record := read_document(self._folder / task, CleanupRecord):
            cgroups.remove(record.cgroups)
            await self._cni.delete(task, record.network)
            await self._containerd.remove_snapshot(snapshot_key(task))
            (self._folder / task).unlink()

"""Creates, copies and deletes this node's volumes, as their records in the cluster require."""

import asyncio
from functools import partial

from loguru import logger

from raftctl.runner.disks import shared, transfer
from raftctl.runner.disks.mounts import MountManager
from raftctl.runner.disks.volumes import Volumes
from raftctl.runner.disks.workers import run_workers
from raftctl.runner.errors import cause_of
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel.errors import Rejected
from statemachine.model.disks import provisioning, records as disks
from statemachine.model.disks.provisioning import VolumeReport
from statemachine.model.disks.records import Volume, VolumeState
from statemachine.protocol.requests.runner_commands import runner_command
from statemachine.runtime.backoff import Backoff
from statemachine.runtime.concurrency import off_loop

_VERBS = {VolumeState.NEW: "set it up", VolumeState.FILLING: "copy it", VolumeState.DELETING: "delete its old volume"}
_PROGRESS_INTERVAL = 0.5
_AT_ONCE = 2
"""The limit on concurrent copies, and separately on creations and deletions. Each may hold a thread for minutes."""


class VolumeManager:
    """Watches this node's volume records, does the work that each one's state asks for, and reports the outcome."""

    def __init__(self, caller: Caller, node_name: str, volumes: Volumes, mount_manager: MountManager) -> None:
        self._caller, self._node_name, self._volumes, self._mount_manager = caller, node_name, volumes, mount_manager
        self._copies, self._other_work = asyncio.Semaphore(_AT_ONCE), asyncio.Semaphore(_AT_ONCE)

    async def run(self, node_id: str) -> None:
        updates = self._caller.follow(disks.by_node, node_id)
        await run_workers(updates, lambda volume: volume.state if volume.state in _VERBS else None, self._reconcile)

    async def _reconcile(self, volume: Volume) -> None:
        """Do a volume's pending work, retrying with back-off. Each new error is reported, and so is the success."""
        reported = volume.error
        for pause in Backoff():
            try:
                await self._apply(volume)
                break
            except (OSError, Rejected) as error:
                if reported != (reported := f"{self._node_name} cannot {_VERBS[volume.state]}: {cause_of(error)}"):
                    logger.warning("an operation on a volume failed", disk=volume.disk, cause=reported)
                    await self._report(VolumeReport(volume.id, volume.state, error=reported))
            await asyncio.sleep(pause)
        logger.info("an operation on a volume succeeded", disk=volume.disk, volume=volume.id, was=str(volume.state))
        await self._report(VolumeReport(volume.id, volume.state, is_done=True))

    async def _apply(self, volume: Volume) -> None:
        loop = asyncio.get_running_loop()
        reported_at = loop.time() - _PROGRESS_INTERVAL

        async def report_progress(copied: int, total: int) -> None:
            nonlocal reported_at
            if loop.time() - reported_at >= _PROGRESS_INTERVAL:
                await self._report(VolumeReport(volume.id, volume.state, copied=copied, total=total))
                reported_at = loop.time()

        if volume.state is VolumeState.NEW and volume.spec.path:
            await shared.require(volume.spec.path)
        elif volume.state is VolumeState.NEW:
            async with self._other_work:
                await off_loop(self._volumes.create, volume.id, volume.spec)
        elif volume.state is VolumeState.DELETING:
            await self._mount_manager.unmount(volume.id)
            async with self._other_work:
                await off_loop(self._volumes.delete, volume.id)
        else:
            assert volume.source is not None
            async with self._copies:
                await transfer.receive(self._caller, self._volumes, volume, volume.source, report_progress)

    async def _report(self, report: VolumeReport) -> None:
        await retry(partial(self._caller.request, runner_command(provisioning.report, report)))

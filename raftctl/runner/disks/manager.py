"""Brings this node's volumes to what their records ask for: made, filled or deleted."""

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
from statemachine.model.disks import records as disks
from statemachine.model.disks.provisioning import VolumeReport
from statemachine.model.disks.records import Volume, VolumeState
from statemachine.protocol.requests.cluster import ReportVolume
from statemachine.runtime.backoff import Backoff
from statemachine.runtime.concurrency import off_loop

_VERBS = {VolumeState.NEW: "set it up", VolumeState.FILLING: "copy it", VolumeState.DELETING: "delete its old volume"}
_PROGRESS_INTERVAL = 0.5
_AT_ONCE = 2
"""So many are filled, and so many more made or deleted. Each may hold one of the daemon's threads for minutes."""


class VolumeManager:
    def __init__(self, caller: Caller, node_name: str, volumes: Volumes, mount_manager: MountManager) -> None:
        self._caller, self._node_name, self._volumes, self._mount_manager = caller, node_name, volumes, mount_manager
        self._copies, self._chores = asyncio.Semaphore(_AT_ONCE), asyncio.Semaphore(_AT_ONCE)

    async def run(self, node_id: str) -> None:
        updates = self._caller.follow(disks.by_node, node_id)
        await run_workers(updates, lambda volume: volume.state if volume.state in _VERBS else None, self._see_to)

    async def _see_to(self, volume: Volume) -> None:
        told = volume.error
        for pause in Backoff():
            try:
                await self._act_on(volume)
                break
            except (OSError, Rejected) as error:
                if told != (told := f"{self._node_name} cannot {_VERBS[volume.state]}: {cause_of(error)}"):
                    logger.warning("a volume is in trouble", disk=volume.disk, cause=told)
                    await self._report(VolumeReport(volume.id, volume.state, error=told))
            await asyncio.sleep(pause)
        logger.info("a volume was seen to", disk=volume.disk, volume=volume.id, was=str(volume.state))
        await self._report(VolumeReport(volume.id, volume.state, is_done=True))

    async def _act_on(self, volume: Volume) -> None:
        loop = asyncio.get_running_loop()
        told_at = loop.time() - _PROGRESS_INTERVAL

        async def tell(copied: int, total: int) -> None:
            nonlocal told_at
            if loop.time() - told_at >= _PROGRESS_INTERVAL:
                await self._report(VolumeReport(volume.id, volume.state, copied=copied, total=total))
                told_at = loop.time()

        if volume.state is VolumeState.NEW and volume.spec.path:
            await shared.require(volume.spec.path)
        elif volume.state is VolumeState.NEW:
            async with self._chores:
                await off_loop(self._volumes.create, volume.id, volume.spec)
        elif volume.state is VolumeState.DELETING:
            await self._mount_manager.unmount(volume.id)
            async with self._chores:
                await off_loop(self._volumes.delete, volume.id)
        else:
            assert volume.source is not None
            async with self._copies:
                await transfer.receive(self._caller, self._volumes, volume, volume.source, tell)

    async def _report(self, report: VolumeReport) -> None:
        await retry(partial(self._caller.request, ReportVolume(report)))

"""Deletes the directories of old tasks: by age, by count, when the disk is short, and once the cluster forgets them.

The ledger says so first, then the directory goes, and last of all the row. A crash in between reruns nothing.
"""

import asyncio
import os
import shutil
import time
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from raftctl.runner.state import RetainedTask, StateStore
from raftctl.runner.supervisor import usage
from raftctl.runner.task_directory import SHARED_ROOT, TaskDirectory
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.model.jobs import tasks
from statemachine.runtime.concurrency import off_loop, race

INTERVAL = 5.0
_PAGE = 500
_SHORT_OF_SPACE = 2**30
"""Or a tenth of a disk that is small."""
_SMALL_GRACE, _SMALL = 3600, 2**20
"""Even on a disk that is short, a task that would free next to nothing is kept for this long."""


class TaskRetention(NamedTuple):
    tasks: int = 10_000
    seconds: float = 7 * 86400


class GarbageCollector:
    def __init__(self, root: Path, store: StateStore, retention: TaskRetention) -> None:
        self._root, self._store, self._retention = root, store, retention

    def reconcile(self) -> list[str]:
        """Give a row to each directory that has none, and return those that a crash left half collected."""
        rows = {name: self._store.row(name) for name in os.listdir(self._root) if (self._root / name).is_dir()}
        self._store.add({name: 0 for name, row in rows.items() if row is None})
        return [name for name, row in rows.items() if row and row.collected]

    async def run(self, caller: Caller, node_id: str, unfinished: list[str]) -> None:
        await self._remove(unfinished)
        await race(self._sweep_regularly(), self._follow_cluster(caller, node_id))

    async def sweep(self) -> None:
        await self._store.run(self._store.flush)
        now, surplus = time.time(), await self._store.run(self._store.count_retained) - self._retention.tasks
        async for page in self._pages():
            aged = [task.id for task in page if now - task.settled_at > self._retention.seconds]
            await self._collect(aged, "because of its age")
            counted = [task.id for task in page[len(aged) :] if not task.is_unread][: max(0, surplus - len(aged))]
            await self._collect(counted, "because it keeps only so many")
            surplus -= len(aged) + len(counted)
            if surplus <= 0 and len(aged) < len(page):
                break
        if _is_short(self._root) or _is_short(SHARED_ROOT):
            await self._make_room(now)

    async def _sweep_regularly(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            began = loop.time()
            await self.sweep()
            await asyncio.sleep(max(INTERVAL, 20 * (loop.time() - began)))

    async def _make_room(self, now: float) -> None:
        """Results that nobody has read are never deleted for room. The node takes no more tasks instead."""
        async for page in self._pages():
            for task in page:
                if not (is_short_here := _is_short(self._root)) and not _is_short(SHARED_ROOT):
                    return
                age, directory = now - task.settled_at, TaskDirectory(self._root / task.id)
                if task.is_unread or not (is_short_here or directory.work.is_symlink()):
                    continue
                if age >= _SMALL_GRACE or await off_loop(directory.size) >= _SMALL:
                    await self._collect([task.id], "because its disk was nearly full")

    async def _follow_cluster(self, caller: Caller, node_id: str) -> None:
        async for _ in caller.follow(tasks.deletions, node_id):
            while await self._forget_with(caller):
                await asyncio.sleep(INTERVAL)
            await asyncio.sleep(1)

    async def _forget_with(self, caller: Caller) -> bool:
        """Returns whether some that the cluster has forgotten have yet to end here. It will not mention them again."""
        ending, after = list[str](), ""
        if unsettled := tuple(await self._store.run(self._store.unsettled)):
            ending, _ = await retry(partial(_ask_which_are_unknown, caller, unsettled))
        while page := await self._store.run(self._store.settled, after, _PAGE):
            after = max(page)
            unknown, restored_at = await retry(partial(_ask_which_are_unknown, caller, tuple(page)))
            # What a restored backup never knew was not thrown away by anyone. It is left to grow old.
            gone = [task for task in unknown if page[task] >= restored_at or await self._is_collected(task)]
            if removed := await self._collect(gone, "because its job was removed"):
                await self._store.run(self._store.forget, removed)
        return bool(ending)

    async def _pages(self) -> AsyncIterator[list[RetainedTask]]:
        last = None
        while page := await self._store.run(self._store.retained, last, _PAGE):
            yield page
            last = page[-1]

    async def _collect(self, task_ids: list[str], why: str) -> list[str]:
        """Returns those whose directories are gone."""
        if task_ids:
            await self._store.run(self._store.collect, task_ids, why)
            logger.info("collecting tasks", count=len(task_ids), why=why)
        return await self._remove(task_ids)

    async def _remove(self, task_ids: list[str]) -> list[str]:
        removed = []
        for task_id in task_ids:
            try:
                await off_loop(TaskDirectory(self._root / task_id).remove)
                removed.append(task_id)
            except OSError as error:
                logger.warning("cannot delete a task's directory", task=task_id, cause=str(error))
        return removed

    async def _is_collected(self, task_id: str) -> bool:
        return bool((row := await self._store.run(self._store.row, task_id)) and row.collected)


def _is_short(path: Path | str) -> bool:
    try:
        total, _, free = shutil.disk_usage(path)
    except OSError:  # A container may have no /var/tmp.
        return False
    lacks_inodes = any(level.kind == usage.INODES and level.is_low for level in usage.levels([str(path)]).values())
    return lacks_inodes or free < min(_SHORT_OF_SPACE, total / 10)


async def _ask_which_are_unknown(caller: Caller, task_ids: tuple[str, ...]) -> tuple[list[str], float]:
    return await caller.read(tasks.unknown, task_ids)

"""Deletes the directories of ended tasks: once the cluster forgets them, by age, by count, or when disk space is low.

The state store first marks a task as collected, then its directory is deleted, and its row is deleted last. So a crash
between these steps never makes the task run again.

No limit of this node applies to result files that a later job still needs as its inputs.
"""

import asyncio
import contextlib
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
from statemachine.kernel.errors import Denied, Invalid, OutcomeUnknown, Unavailable
from statemachine.model.inputs import queries as input_queries
from statemachine.model.jobs import tasks
from statemachine.runtime.concurrency import off_loop, race

INTERVAL = 5.0
_PAGE = 500
_FOR_AGE = "because of its age"
_LOW_SPACE = 2**30
"""The free bytes below which a disk is low on space. A tenth of the disk's size applies if that is smaller."""
_SMALL_TASK_GRACE, _SMALL_TASK_BYTES = 3600, 2**20
"""The limits within which an ended task is retained even when disk space is low.

The task must be younger than `_SMALL_TASK_GRACE` seconds, and smaller than `_SMALL_TASK_BYTES`.
"""
_UNKNOWN_TASK_AGE = 7 * 86400
"""How long a node with no age limit retains a task that is missing from a restored backup, and so has no record."""
_UNKNOWN_TASK_INTERVAL = 3600.0


class TaskRetention(NamedTuple):
    """How many ended tasks a node retains, and for how long."""

    tasks: int = 10_000
    seconds: float | None = None
    """With None, a task is retained for as long as the cluster has a record of it."""


class GarbageCollector:
    """Applies the retention limits to this node's ended tasks."""

    def __init__(self, root: Path, store: StateStore, retention: TaskRetention) -> None:
        self._root, self._store, self._retention = root, store, retention
        self._has_deletions = asyncio.Event()
        self._caller: Caller | None = None

    def reconcile(self) -> list[str]:
        """Add a row for each task directory that has none, and return the tasks that a crash left half collected."""
        rows = {name: self._store.row(name) for name in os.listdir(self._root) if (self._root / name).is_dir()}
        self._store.add({name: 0 for name, row in rows.items() if row is None})
        return [name for name, row in rows.items() if row and row.collected]

    async def run(self, caller: Caller, node_id: str, unfinished: list[str]) -> None:
        """Delete the half-collected tasks in `unfinished`, and then collect tasks until cancelled."""
        self._caller = caller
        await self._remove(unfinished)
        await race(self._sweep_regularly(), self._follow_deletions(caller, node_id), self._forget_regularly(caller))

    async def sweep(self) -> None:
        """Collect the tasks that are too old or too many, and then more if disk space is low."""
        await self._store.run(self._store.flush)
        now, surplus = time.time(), await self._store.run(self._store.count_retained) - self._retention.tasks
        max_age = self._retention.seconds
        async for page in self._pages():
            aged = [task.id for task in page if max_age is not None and now - task.settled_at > max_age]
            await self._collect(expired := await self._unneeded(aged), _FOR_AGE)
            read = [task.id for task in page[len(aged) :] if not task.is_unread] if surplus > len(expired) else []
            counted = (await self._unneeded(read))[: max(0, surplus - len(expired))]
            await self._collect(counted, "because it keeps only so many")
            surplus -= len(expired) + len(counted)
            if surplus <= 0 and len(aged) < len(page):
                break
        if is_low_on_space(self._root) or is_low_on_space(SHARED_ROOT):
            await self._make_room(now)

    async def _sweep_regularly(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            began = loop.time()
            await self.sweep()
            await asyncio.sleep(max(INTERVAL, 20 * (loop.time() - began)))

    async def _make_room(self, now: float) -> None:
        """Collect the oldest tasks until there is enough free space.

        Results that nobody has read are never deleted to make room. The node stops accepting tasks instead. But
        unread output does not protect a task's working files, unless its job names some of them as results. Otherwise
        each attempt of a task that keeps failing would hold on to all that it had written.
        """
        async for page in self._pages():
            unneeded = set(await self._unneeded([task.id for task in page if not task.is_unread]))
            for task in (task for task in page if task.is_unread or task.id in unneeded):
                if not (is_root_low := is_low_on_space(self._root)) and not is_low_on_space(SHARED_ROOT):
                    return
                age, directory = now - task.settled_at, TaskDirectory(self._root / task.id)
                if not (is_root_low or directory.work.is_symlink()):
                    continue
                if task.is_unread and not await off_loop(_has_only_scratch_files, directory):
                    continue
                if age < _SMALL_TASK_GRACE and await off_loop(directory.size) < _SMALL_TASK_BYTES:
                    continue
                if task.is_unread:
                    await _remove_work(directory)
                else:
                    await self._collect([task.id], "because its disk was nearly full")

    async def _unneeded(self, task_ids: list[str]) -> list[str]:
        """Leave out the tasks whose result files a later job needs, or all that have any if the cluster cannot say."""
        if not task_ids or self._caller is None:
            return task_ids
        with_files = await off_loop(lambda: [each for each in task_ids if _has_results(self._root / each)])
        try:
            needed = set(await self._caller.read(input_queries.still_needed, tuple(with_files)) if with_files else ())
        except (Unavailable, OutcomeUnknown):
            needed = set(with_files)
        except (Invalid, Denied):  # The gateway runs release 0.1, so no job has inputs.
            needed = set()
        return [each for each in task_ids if each not in needed]

    async def _follow_deletions(self, caller: Caller, node_id: str) -> None:
        async for _ in caller.follow(tasks.deletions, node_id):
            self._has_deletions.set()

    async def _forget_regularly(self, caller: Caller) -> None:
        """Look for unknown tasks after each deletion, and at intervals for those that a restore has left to age."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_UNKNOWN_TASK_INTERVAL):
                    await self._has_deletions.wait()
            self._has_deletions.clear()
            while await self._forget_unknown(caller):
                await asyncio.sleep(INTERVAL)
            await asyncio.sleep(1)

    async def _forget_unknown(self, caller: Caller) -> bool:
        """Delete the ended tasks that the cluster no longer knows, and return whether any of them had to be left.

        A task is left if it is not yet settled, which means recorded here as no longer live in the cluster. The caller
        must then try again later, because the cluster will not announce that deletion a second time.
        """
        running, after = list[str](), ""
        if unsettled := tuple(await self._store.run(self._store.unsettled)):
            running, _ = await retry(partial(caller.read, tasks.unknown, unsettled))
        while page := await self._store.run(self._store.settled, after, _PAGE):
            after = max(page)
            unknown, restored_at = await retry(partial(caller.read, tasks.unknown, tuple(page)))
            # Nobody deleted a task that is only missing from a restored backup, so an age limit applies to it.
            if self._retention.seconds is None:
                aged = [task for task in unknown if time.time() - page[task].settled_at > _UNKNOWN_TASK_AGE]
                await self._collect([task for task in aged if page[task].created_at < restored_at], _FOR_AGE)
            gone = [task for task in unknown if page[task].created_at >= restored_at or await self._is_collected(task)]
            if removed := await self._collect(gone, "because its job was removed"):
                await self._store.run(self._store.forget, removed)
        return bool(running)

    async def _pages(self) -> AsyncIterator[list[RetainedTask]]:
        last = None
        while page := await self._store.run(self._store.retained, last, _PAGE):
            yield page
            last = page[-1]

    async def _collect(self, task_ids: list[str], why: str) -> list[str]:
        """Mark tasks as collected, delete their directories, and return the tasks whose directories are gone."""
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


def _has_results(path: Path) -> bool:
    return (launch := TaskDirectory(path).launch()) is not None and bool(launch.outputs)


def _has_only_scratch_files(directory: TaskDirectory) -> bool:
    """Return whether a task still has a working directory, and its job names no file there as a result."""
    launch = directory.launch() if os.path.lexists(directory.work) else None
    return launch is not None and not launch.outputs


async def _remove_work(directory: TaskDirectory) -> None:
    logger.info("deleting a task's working files, because its disk is nearly full", task=directory.path.name)
    try:
        await off_loop(directory.remove_work)
    except OSError as error:
        logger.warning("cannot delete a task's files", task=directory.path.name, cause=str(error))


def is_low_on_space(path: Path | str) -> bool:
    try:
        total, _, free = shutil.disk_usage(path)
    except OSError:  # A container may have no /var/tmp.
        return False
    lacks_inodes = any(level.kind == usage.INODES and level.is_low for level in usage.levels([str(path)]).values())
    return lacks_inodes or free < min(_LOW_SPACE, total / 10)

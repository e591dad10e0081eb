"""Counts and stops the tasks of a node whose daemon is not running, and may never run again."""

import asyncio
import contextlib
from pathlib import Path

from raftctl.runner import layout
from raftctl.runner.disks.volumes import Volumes
from raftctl.runner.drivers.containers import paths
from raftctl.runner.linux import cgroups, strays
from raftctl.runner.supervisor import client
from raftctl.runner.task import mark_shutdown
from raftctl.runner.task_directory import TaskDirectory
from statemachine.node import instance_file
from statemachine.node.directory import DataDirectory
from statemachine.protocol.types import HealthCheck
from statemachine.runtime.concurrency import off_loop


def tasks_check(running: int) -> HealthCheck:
    """Return the line of `raftctl status` that says how many tasks are running."""
    return HealthCheck("tasks", True, f"{running} running")


def count(root: Path) -> int:
    """Return the number of tasks under `root` whose supervisors answer."""

    async def answers(directory: TaskDirectory) -> bool:
        with contextlib.suppress(OSError, client.UnknownSupervisor):
            async with asyncio.timeout(client.TIMEOUT), client.connect(directory):
                return True
        return False

    async def ask_all() -> int:
        return sum(await asyncio.gather(*(answers(each) for each in _unfinished(root) if each.is_locked())))

    return asyncio.run(ask_all())


async def tear_down_node(directory: DataDirectory, *, is_shutdown: bool = False) -> int:
    """Stop every task, remove the node's mounts and network devices, and return how many tasks were running.

    A copy of a data directory refers to the original's processes and network devices. So for a copy, this stops only
    the tasks of the supervisors that run in the copy, and leaves the network alone.
    """
    layout.require_known(directory)
    is_original = not instance_file.may_be_a_copy(directory)
    stopped = await stop_all(directory.tasks, with_strays=is_original, is_shutdown=is_shutdown)
    await stop_all(directory.environments, with_strays=is_original)
    await off_loop(Volumes(directory.disks).unmount_all)
    if is_original:
        await paths.tear_down(paths.ContainerPaths(directory, directory.require_node()))
    return stopped


async def stop_all(root: Path, *, with_strays: bool = True, is_shutdown: bool = False) -> int:
    """Stop every task, wait until they have ended, and return their number. In a shutdown, they count as lost."""
    unfinished = _unfinished(root)
    for directory in unfinished:
        directory.require_known()
        if is_shutdown:
            mark_shutdown(directory)
    return sum(await asyncio.gather(*(stop(directory, with_strays) for directory in unfinished)))


async def stop(directory: TaskDirectory, with_strays: bool) -> bool:
    """Stop the task in a directory, wait until it has ended, and return whether it was running."""
    was_running = False
    if directory.is_locked():
        with contextlib.suppress(OSError, client.UnknownSupervisor):
            async with client.connect(directory) as connection:
                was_running = True
                connection.stop()
                await connection.wait()
    if with_strays and not directory.final_state() and (launch := directory.launch()):
        was_running |= bool(await off_loop(strays.kill, launch))
        cgroups.remove(launch.cgroups)
    return was_running


def _unfinished(root: Path) -> list[TaskDirectory]:
    return [directory for directory in map(TaskDirectory, root.glob("*/")) if not directory.final_state()]

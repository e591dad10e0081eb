"""What differs between kinds of task: how one is set up, reached and cleared away. The rest is the supervisor's."""

import asyncio
import os
import pwd
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from raftctl.runner.linux.cgroups import Cgroups
from raftctl.runner.spawner import inherited_environment
from raftctl.runner.task_directory import Launch, LaunchUser, TaskDirectory
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel.commands import P, Query, T
from statemachine.kernel.errors import Conflict, NotFound
from statemachine.model.disks.leases import Lease
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.jobs.tasks import Report, Task


async def read_job(caller: Caller, query: Query[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Read something of an assigned task's job that never changes, such as its spec.

    A stale read nearly always has it. But this node may have been promoted since, and its own replica be catching up.
    """
    try:
        return await retry(lambda: caller.read_stale(query, *args, **kwargs))
    except NotFound:
        return await retry(lambda: caller.read(query, *args, **kwargs))


class PrepareRequest(NamedTuple):
    task: Task
    spec: JobSpec
    directory: TaskDirectory
    disks: list[tuple[Lease, Path]]


class Driver:
    """Each is told of every task, and minds only its own."""

    def user(self, spec: JobSpec) -> LaunchUser | None:
        """The other user of this machine that the task runs as, if any."""
        return None

    async def prepare(self, order: PrepareRequest, launch: Launch) -> Launch:
        """Complete a launch that has the job's own command and variables. It may be repeated after a crash."""
        raise NotImplementedError

    def adopt(self, directory: TaskDirectory) -> None:
        """A task that an earlier daemon may have prepared."""

    async def expose(self, directory: TaskDirectory) -> None:
        """Its supervisor is there, and has picked its ports."""

    def clean_up(self, directory: TaskDirectory, ending: Report) -> Report:
        """None of its processes is left."""
        return ending

    async def run(self) -> None:
        """Begins once every task that may be running has been adopted."""
        await asyncio.Event().wait()


class ProcessDriver(Driver):
    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroups, self._inherited = cgroups, inherited_environment()

    def user(self, spec: JobSpec) -> LaunchUser | None:
        if spec.user is None:
            return None
        try:
            account = pwd.getpwuid(int(spec.user)) if spec.user.isdecimal() else pwd.getpwnam(spec.user)
        except (KeyError, OverflowError):
            raise NotFound(f"there is no user {spec.user} on this node") from None
        if account.pw_uid == os.geteuid():
            return None
        if os.geteuid():
            raise Conflict(f"only a daemon that runs as root can run a task as {spec.user}")
        return LaunchUser(account.pw_uid, account.pw_gid, os.getgrouplist(account.pw_name, account.pw_gid))

    async def prepare(self, order: PrepareRequest, launch: Launch) -> Launch:
        login = {}
        if launch.user:
            account = pwd.getpwuid(launch.user.uid)
            login = {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}
        groups, oom_counter, unenforced = self._cgroups.plan(launch.task, order.spec.limits)
        env = self._inherited | login | launch.env
        return replace(launch, env=env, cgroups=groups, oom_counter=oom_counter, unenforced=unenforced)

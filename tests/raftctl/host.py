"""A stand-in for the daemon around one task, whose supervisor and payload are real."""

import asyncio

import psutil

from raftctl.runner.output.streams import OutputStream
from raftctl.runner.spawner import inherited_environment
from raftctl.runner.supervisor import protocol
from raftctl.runner.task import TaskRunner
from raftctl.runner.task_directory import Launch, TaskDirectory
from statemachine.model.jobs.tasks import Task, TaskState
from statemachine.runtime.concurrency import running
from tests.system.processes import eventually, is_alive

IDLE = "while :; do sleep 0.05; done"
"""Shell code that waits, and runs its traps promptly."""


async def until(condition):
    return await asyncio.to_thread(eventually, condition)


class Host:
    """One task's directory, with a new `TaskRunner` for each daemon that the test starts."""

    def __init__(self, path, spawner):
        self.directory, self.spawner = TaskDirectory(path), spawner

    async def prepare(self, task, directory):
        directory.clear_work()
        directory.write_launch(self._launch)

    def attempt(self, command, state=TaskState.ASSIGNED, timeout=None, **details):
        env = inherited_environment() | {protocol.LINEAGE: str(self.directory.path)}
        self._launch = Launch("t1", list(command), env, timeout, **details)
        self._reports = asyncio.Queue()
        attempt = TaskRunner(self.directory, self.prepare, self.spawner, self._reports.put_nowait)
        attempt.assign(Task("t1", "job", 1, 0, state=state))
        return attempt

    def successor(self):
        """Return the `TaskRunner` of the next daemon, for a task that the cluster believes to be running."""
        return self.attempt(["false"], TaskState.RUNNING)

    async def abandon(self, command, **details):
        """Start the task as a daemon that then dies. Returns the payload's process."""
        async with running(self.attempt(command, **details).run()):
            return await self.payload()

    async def kill_supervisor(self, payload):
        (supervisor := payload.parent()).kill()
        await until(lambda: not is_alive(supervisor.pid) and not self.directory.is_locked())

    async def payload(self):
        """Wait until the latest `TaskRunner` has reported the task as running, and return the payload's process."""
        return psutil.Process((await self._reports.get()).pid)

    def stream(self, name="stdout"):
        return OutputStream(self.directory.path, name)

    def stdout(self):
        return self.stream().read(0, 2**20)[1]

    async def first_output(self):
        return await until(self.stdout)

    def written(self, name):
        """Return the words in a file of the working directory."""
        path = self.directory.work / name
        return path.read_text().split() if path.exists() else []

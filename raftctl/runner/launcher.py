"""Makes a task's directory ready: its command, its environment and the files shipped with its job."""

from raftctl.runner.spawner import inherited_environment
from raftctl.runner.task_directory import Launch, TaskDirectory
from statemachine.client.caller import Caller
from statemachine.client.connection import insist
from statemachine.kernel import blobs
from statemachine.model import jobs
from statemachine.model.specs import JobSpec
from statemachine.model.tasks import Task


class Launcher:
    """Specs and chunks never change, and the gateway that assigned a task has its job's. So stale reads will do."""

    def __init__(self, caller: Caller, node_name: str) -> None:
        self._caller, self._node_name = caller, node_name

    async def prepare(self, task: Task, directory: TaskDirectory) -> None:
        spec = await insist(lambda: self._caller.read_stale(jobs.spec_of, task.job, task.iteration))
        directory.prepare(Launch(task.id, spec.arguments(task.item), self._environment(task, spec), spec.timeout))
        for shipped in spec.files:
            path = directory.work / shipped.path
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                for address in shipped.chunks:
                    file.write(await self._chunk(address))
            path.chmod(0o755 if shipped.executable else 0o644)

    async def _chunk(self, address: str) -> bytes:
        return await insist(lambda: self._caller.read_stale(blobs.read, address))

    def _environment(self, task: Task, spec: JobSpec) -> dict[str, str]:
        own = {
            "RAFTCTL_JOB": task.job,
            "RAFTCTL_SLOT": str(task.slot),
            "RAFTCTL_ATTEMPT": str(task.attempt),
            "RAFTCTL_TASK": task.id,
            "RAFTCTL_NODE": self._node_name,
        }
        if task.item is not None:
            own["RAFTCTL_ITEM"] = task.item
        return inherited_environment() | dict(spec.env) | own

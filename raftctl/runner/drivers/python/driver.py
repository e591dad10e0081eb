"""The driver for plain processes, extended to put a Python interpreter first on a task's `PATH`."""

import os
import re
import shlex
import sys
from pathlib import Path

from msgspec.structs import replace

from raftctl.runner.drivers.fingerprint import DriverStatuses
from raftctl.runner.drivers.process import PrepareRequest, ProcessDriver
from raftctl.runner.drivers.python.build import VERSION, BuildFailed, Recipe, is_open_to
from raftctl.runner.drivers.python.environments import Environments
from raftctl.runner.linux.cgroups import Cgroups
from raftctl.runner.supervisor import protocol
from raftctl.runner.task_directory import Launch, TaskDirectory
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.model.jobs.spec import PythonSpec
from statemachine.model.jobs.tasks import Report
from statemachine.model.scheduling import python_versions
from statemachine.protocol.requests.cluster import FetchSecrets

_VARIABLE = re.compile(r"\$\{(\w+)\}")


class PythonDriver(ProcessDriver):
    """Runs a task as an ordinary process, in a virtual environment if its job has `pip`."""

    def __init__(self, caller: Caller, cgroups: Cgroups, statuses: DriverStatuses, environments: Environments) -> None:
        super().__init__(cgroups)
        self._caller, self._environments = caller, environments
        statuses.set(python_versions.status(VERSION))

    async def prepare(self, request: PrepareRequest, launch: Launch) -> Launch:
        launch = await super().prepare(request, launch)
        if (python := request.spec.python) is None:
            return launch
        if python.requirements:
            environment = await self._environment(request, launch, python)
            programs, env = environment / "bin", launch.env | {"VIRTUAL_ENV": str(environment)}
        else:
            programs, env = _link_own_python(request.directory, launch), launch.env
        return replace(launch, env=env | {"PATH": f"{programs}{os.pathsep}{env.get('PATH', os.defpath)}"})

    def adopt(self, directory: TaskDirectory) -> None:
        if (launch := directory.launch()) and (environment := launch.env.get("VIRTUAL_ENV")):
            self._environments.adopt(launch.task, Path(environment))

    def clean_up(self, directory: TaskDirectory, report: Report) -> Report:
        self._environments.release(report.task)
        return report

    async def run(self) -> None:
        await self._environments.run()

    async def _environment(self, request: PrepareRequest, launch: Launch, python: PythonSpec) -> Path:
        """Return the task's environment. The installer's output becomes the stderr of a task whose build fails."""
        task, spec = request.task, request.spec
        named, secrets = set(_VARIABLE.findall(python.requirements + python.constraints_file)), {}
        if named & dict(spec.secrets).keys():
            fetched = await retry(lambda: self._caller.request(FetchSecrets(task.id)))
            secrets = {name: os.fsdecode(value) for name, value in fetched.items() if name in named}
        variables = {name: value for name, value in spec.env if name in named}
        recipe = Recipe(python.requirements, python.constraints_file, variables, secrets, launch.user)
        stderr = request.directory.path / protocol.segment_name("stderr", 0)
        stderr.unlink(missing_ok=True)
        try:
            return await self._environments.acquire(task.id, recipe, spec.limits)
        except BuildFailed as failure:
            stderr.write_text(failure.output, encoding="utf-8")
            raise


def _link_own_python(directory: TaskDirectory, launch: Launch) -> Path:
    """Make a folder beside the working directory, in which `python` and `python3` run the daemon's interpreter.

    For a user who cannot reach that interpreter, they run the system's Python of the same version.
    """
    is_open = all(is_open_to(launch.user, Path(path)) for path in (sys.executable, sys.prefix))
    folder = directory.shared_work().parent / "python-bin"
    folder.mkdir(exist_ok=True)
    folder.chmod(0o755)
    for name in ("python", "python3"):  # Through a symbolic link, Python would not find its virtual environment.
        program = shlex.quote(sys.executable) if is_open else f"python{VERSION}"
        (folder / name).write_bytes(os.fsencode(f'#!/bin/sh\nexec {program} "$@"\n'))
        (folder / name).chmod(0o755)
    return folder

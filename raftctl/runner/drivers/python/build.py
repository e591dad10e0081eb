"""Builds one virtual environment with uv.

Installing a package can run its code, so a build runs exactly as a task does: under a supervisor, in a `TaskDirectory`,
as the task's user and within the task's limits. The environment is the folder `venv` in its working directory. The
daemon writes there only before it gives that directory to the user.
"""

import contextlib
import os
import pwd
import re
import secrets
import shutil
import stat
import sys
import time
from collections.abc import AsyncIterator
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from raftctl.runner.drivers.python import index_settings
from raftctl.runner.linux.cgroups import Cgroups, remove as remove_cgroups
from raftctl.runner.output.streams import OutputStream
from raftctl.runner.space_monitor import SpaceMonitor
from raftctl.runner.spawner import Spawner, inherited_environment
from raftctl.runner.supervisor import protocol
from raftctl.runner.supervisor.client import SupervisorConnection
from raftctl.runner.task import TaskRunner
from raftctl.runner.task_directory import Launch, LaunchStorage, LaunchUser, TaskDirectory
from statemachine.kernel.errors import Conflict, Unavailable
from statemachine.model.jobs.spec import Limits
from statemachine.model.jobs.tasks import Task, TaskState
from statemachine.runtime.concurrency import off_loop

VERSION = "{}.{}".format(*sys.version_info)
VENV = "venv"
TIMEOUT = 3600.0
_OUTPUT_BYTES, _SUMMARY_LENGTH = 2**16, 420
_DECORATION = re.compile("[\N{MULTIPLICATION SIGN}╰├│─▶]")
_SCRIPT = f"""set -e
exec >&2
uv=$1 python=$2
shift 2
"$uv" venv --quiet --no-project --python "$python" {VENV}
"$uv" pip install --python {VENV}/bin/python --requirements requirements.txt "$@"
rm -rf tmp uv
sync -f {VENV}
"""
_UV_SETTINGS = {
    "UV_PYTHON_DOWNLOADS": "never",
    "UV_LINK_MODE": "copy",  # Through a hard link, a task that edits a file would change the cache too.
    "UV_NO_PROGRESS": "1",
    "UV_NO_WRAP": "1",
    "NO_COLOR": "1",
}
_FRUGAL = {f"UV_CONCURRENT_{work}": "1" for work in ("BUILDS", "DOWNLOADS", "INSTALLS")}
"""The settings for a build with a limit on memory or processes. By default, uv needs more on a node with more cores."""


class Recipe(NamedTuple):
    """Everything that makes one environment differ from another on the same node."""

    requirements: str
    constraints: str
    variables: dict[str, str]
    """The job's variables that the requirements name as `${NAME}`. `secrets` are the secret ones."""
    secrets: dict[str, str]
    user: LaunchUser | None

    @property
    def key(self) -> str:
        return sha256(ascii((self, sys.version, sys.base_prefix)).encode()).hexdigest()[:32]


class BuildFailed(Conflict):
    """The requirements could not be installed. Passwords have been removed from the message and from `output`."""

    def __init__(self, reason: str, output: str) -> None:
        lines = output.splitlines()
        first = next(
            (at for at, line in enumerate(lines) if line.lstrip().startswith(("error:", "\N{MULTIPLICATION SIGN}"))),
            None,
        )
        summary = " ".join(_DECORATION.sub(" ", " ".join(lines[first or 0 :])).split())
        if first is None or not reason.startswith("exit code"):
            summary = f"{reason}. {summary}".strip()
        if len(summary) > _SUMMARY_LENGTH:
            summary = f"{summary[: _SUMMARY_LENGTH * 2 // 3]} … {summary[-_SUMMARY_LENGTH // 3 :]}"
        super().__init__(f"its `pip` requirements were not installed: {summary}")
        self.output = output


class BuildTools(NamedTuple):
    """The parts of the node that run a supervised process."""

    spawner: Spawner
    cgroups: Cgroups
    space: SpaceMonitor


class Build:
    """One run of uv in `directory`, which must not exist yet. `cache` is a folder that belongs to the recipe's user."""

    def __init__(
        self, tools: BuildTools, directory: TaskDirectory, cache: Path, recipe: Recipe, limits: Limits
    ) -> None:
        self._tools, self._cache, self._recipe = tools, cache, recipe
        self.directory, self.limits = directory, limits
        self._secrets = list(recipe.secrets.values())
        self._runner = TaskRunner(directory, self._prepare, tools.spawner, lambda _: None, self._watching)
        self._runner.assign(Task(directory.path.name, job="", iteration=0, slot=0))

    def stop(self) -> None:
        self._runner.stop()

    async def run(self) -> None:
        """Return once the environment is complete and on disk, or raise `BuildFailed`."""
        report = await self._tools.space.clean_up(self.directory, await self._runner.run())
        if launch := self.directory.launch():
            remove_cgroups(launch.cgroups)
        self.directory.delete_secrets()
        if report.state is TaskState.LOST:  # The tasks are not at fault, and are prepared again.
            raise Unavailable(f"the build of a Python environment was interrupted: {report.reason}")
        if report.state is not TaskState.SUCCEEDED:
            stream = OutputStream(self.directory.path, "stderr")
            start, data = stream.read(max(0, stream.end() - _OUTPUT_BYTES), _OUTPUT_BYTES)
            output = (data.partition(b"\n")[2] if start else data).decode(errors="replace")
            reason = (report.reason or "").removeprefix("cannot prepare the task: ")
            raise BuildFailed(*(index_settings.redacted(text, self._secrets) for text in (reason, output)))

    @contextlib.asynccontextmanager
    async def _watching(self, directory: TaskDirectory, connection: SupervisorConnection) -> AsyncIterator[None]:
        with self._tools.space.watching(directory, connection):
            yield

    async def _prepare(self, task: Task, directory: TaskDirectory) -> None:
        cgroups, user = self._tools.cgroups, self._recipe.user
        command, env = await off_loop(self._write_files)
        groups, oom_counter, _ = cgroups.plan(task.id, self.limits)
        directory.write_secrets({name: os.fsencode(value) for name, value in env.items()})
        launch = Launch(
            task=task.id,
            command=command,
            env={protocol.LINEAGE: secrets.token_hex(16)},
            timeout=TIMEOUT,
            grace=0,
            stop_scope="all",
            user=user,
            cgroups=groups,
            oom_counter=oom_counter,
            memory_limit=self.limits.memory,
            storage=LaunchStorage(directory.folders(), disks=[str(self._cache)], prepared_at=time.time()),
        )
        directory.write_launch(launch)
        cgroups.create(task.id, self.limits)

    def _write_files(self) -> tuple[list[str], dict[str, str]]:
        """Fill the working directory, and return the command and the variables that build the environment in it."""
        from uv import find_uv_bin

        recipe, user = self._recipe, self._recipe.user
        settings = index_settings.read(recipe.requirements, is_other_user=user is not None)
        self._secrets += settings.passwords
        self.directory.clear_work(shared=user is not None)
        work, uv = self.directory.shared_work(), Path(find_uv_bin())
        (work / "tmp").mkdir()
        (work / "requirements.txt").write_text(settings.requirements, encoding="utf-8")
        # This file also keeps uv from looking for one in the parent folders, such as /var/tmp, where anyone may write.
        (work / "uv.toml").write_text(settings.uv_toml, encoding="utf-8")
        arguments = settings.arguments
        if recipe.constraints:
            (work / "constraints.txt").write_text(recipe.constraints, encoding="utf-8")
            arguments = [*arguments, "--constraints", "constraints.txt"]
        if not is_open_to(user, uv):
            uv = Path(shutil.copy(uv, work / "uv"))
            uv.chmod(0o700)
        env = inherited_environment() | settings.variables | recipe.variables | recipe.secrets | _UV_SETTINGS
        env |= {"UV_CACHE_DIR": str(self._cache), "TMPDIR": str(work / "tmp")}
        env |= _FRUGAL if self.limits.memory or self.limits.processes else {"UV_COMPILE_BYTECODE": "1"}
        if user:
            env["HOME"] = pwd.getpwuid(user.uid).pw_dir
            for path in (*work.iterdir(), work):
                os.chown(path, user.uid, user.gid)
        python = sys.executable if is_open_to(user, Path(sys.executable)) else VERSION
        return ["/bin/sh", "-c", _SCRIPT, "build", str(uv), python, *arguments], env


def is_open_to(user: LaunchUser | None, path: Path) -> bool:
    """Return whether a user, where None is the daemon's own, may run a program or enter a folder."""
    if user is None:
        return True
    for each in {step for end in (path, path.resolve()) for step in (end, *end.parents)}:
        found = each.stat()
        in_group = found.st_gid in (user.gid, *user.groups)
        if not found.st_mode & (
            stat.S_IXUSR if found.st_uid == user.uid else stat.S_IXGRP if in_group else stat.S_IXOTH
        ):
            return False
    return True

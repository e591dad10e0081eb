"""A node's virtual environments: one for each set of requirements and Unix user, shared by the tasks that need it.

Each environment is a `TaskDirectory` in the data directory's `environments/`, under a name that is never used again.
Its file `ready` is written only after the build has succeeded and been synced, and a directory without that file is
never used. `ready` holds a fingerprint of the environment's files, which is checked before each task starts. If a task
has changed them, later tasks get a new environment, and the old one is deleted once its tasks have ended.

Each user also has a directory for uv's cache. uv does not sync that, so it is not used again after a reboot.
"""

import asyncio
import contextlib
import os
import secrets
import time
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

import msgspec
from loguru import logger

from raftctl.runner import gc, orphans
from raftctl.runner.drivers.python.build import VENV, Build, BuildFailed, BuildTools, Recipe
from raftctl.runner.supervisor import protocol
from raftctl.runner.task_directory import LaunchUser, TaskDirectory, walk
from statemachine.model.jobs.spec import Limits
from statemachine.runtime import files
from statemachine.runtime.concurrency import off_loop, stop

FORMAT = 1
KEEP_UNUSED_FOR, KEEP_CACHE_FOR = 7 * 86400, 86400
MAX_UNUSED = 20
_BETWEEN_TASKS = 30.0
"""How long an unused environment is kept even on a low disk, because its job's next task may be about to start."""
_READY, _CACHE_PREFIX = "ready", "cache-"


class _Ready(msgspec.Struct):
    """The contents of an environment's `ready` file. The file's time says when the environment was last used."""

    version: int
    key: str
    fingerprint: str


@dataclass
class _Provision:
    """The work of checking an environment, or building it, that the tasks which ask for it meanwhile wait for."""

    limits: Limits
    waiters: set[str] = field(default_factory=set)
    build: Build | None = None
    cache: str | None = None
    work: "asyncio.Task[str]" = field(init=False)


class Environments:
    """Builds environments, hands them to tasks, and deletes those that are no longer used."""

    def __init__(self, root: Path, tools: BuildTools) -> None:
        self._root, self._tools = root, tools
        self._by_key = {ready.key: path.name for path in root.glob("*/") if (ready := _read_ready(path))}
        """The name of the usable environment for each recipe's key."""
        self._by_task: dict[str, str] = {}
        self._provisions: dict[str, _Provision] = {}
        self._deleting = asyncio.Lock()
        self._has_directories = asyncio.Event()
        if root.exists():
            self._has_directories.set()

    async def acquire(self, task: str, recipe: Recipe, limits: Limits) -> Path:
        """Return the path of an intact environment, which is kept until `release`. Raises `BuildFailed`."""
        self._has_directories.set()
        key = recipe.key
        while True:
            if (provision := self._provisions.get(key)) is None:
                provision = self._provisions[key] = _Provision(limits)
                provision.work = asyncio.create_task(self._provide(recipe, provision))
            elif not provision.waiters:  # It was abandoned, and is stopping.
                await asyncio.wait([provision.work])
                continue
            provision.waiters.add(task)
            try:
                return _venv_of(self._root / await asyncio.shield(provision.work))
            except BuildFailed:
                if provision.limits == limits:  # Otherwise, the other job's limits may have been the cause.
                    raise
            finally:
                provision.waiters.discard(task)
                if not provision.waiters and provision.build:
                    provision.build.stop()

    def adopt(self, task: str, environment: Path) -> None:
        """Keep the environment that a task of an earlier daemon uses."""
        for path in self._root.glob("*/"):
            if _venv_of(path) == environment:
                self._by_task[task] = path.name

    def release(self, task: str) -> None:
        if name := self._by_task.pop(task, None):
            with contextlib.suppress(OSError):
                os.utime(self._root / name / _READY)

    async def run(self) -> None:
        """Collect environments until cancelled. Builds that are under way then are killed."""
        try:
            await self._has_directories.wait()
            while True:
                await self.collect(time.time())
                await asyncio.sleep(gc.INTERVAL)
        finally:
            for provision in self._provisions.values():
                if provision.build:
                    provision.build.directory.disown()
            await stop(*(provision.work for provision in self._provisions.values()))

    async def collect(self, now: float) -> None:
        """Delete what is unused and unusable, old, too much, or on a low disk. The least recently used go first."""
        last_used = await off_loop(self._last_used)
        surplus = len(set(self._by_key.values()) - set(self._by_task.values())) - MAX_UNUSED
        for name in sorted(last_used, key=lambda name: (not name.startswith(_CACHE_PREFIX), last_used[name])):
            async with self._deleting:
                if self._is_in_use(name):
                    continue
                age, directory = now - last_used[name], TaskDirectory(self._root / name)
                is_low = gc.is_low_on_space(directory.shared_work())
                if name.startswith(_CACHE_PREFIX):
                    is_due = is_low or age > KEEP_CACHE_FOR or not name.endswith(protocol.boot_id())
                elif name in self._by_key.values():
                    is_due = age > KEEP_UNUSED_FOR or ((is_low or surplus > 0) and age > _BETWEEN_TASKS)
                    surplus -= is_due
                else:
                    is_due = True
                if is_due:
                    self._by_key = {key: other for key, other in self._by_key.items() if other != name}
                    await _delete(directory)

    def _last_used(self) -> dict[str, float]:
        found = {}
        for path in self._root.glob("*/"):
            with contextlib.suppress(OSError):
                found[path.name] = (ready if (ready := path / _READY).exists() else path).stat().st_mtime
        return found

    def _is_in_use(self, name: str) -> bool:
        return name in self._by_task.values() or any(
            name in (self._by_key.get(key), each.cache, each.build and each.build.directory.path.name)
            for key, each in self._provisions.items()
        )

    async def _provide(self, recipe: Recipe, provision: _Provision) -> str:
        """Return the name of an intact environment for a recipe, marked as used by the tasks that are waiting."""
        try:
            name = self._by_key.get(recipe.key)
            if name and not await off_loop(_is_intact, self._root / name):
                logger.warning("a Python environment has been changed, so it is built again", environment=name)
                (self._root / name / _READY).unlink(missing_ok=True)
                name = None
                del self._by_key[recipe.key]
            name = self._by_key[recipe.key] = name or await self._build(recipe, provision)
            self._by_task |= dict.fromkeys(provision.waiters, name)
            return name
        finally:
            del self._provisions[recipe.key]

    async def _build(self, recipe: Recipe, provision: _Provision) -> str:
        user, name = recipe.user, f"python-{secrets.token_hex(8)}"
        owner = f"{user.uid}{'-confined' * user.no_new_privileges}" if user else "own"
        async with self._deleting:
            provision.cache = f"{_CACHE_PREFIX}{owner}-{protocol.boot_id()}"
            cache = await off_loop(_open_cache, TaskDirectory(self._root / provision.cache), user)
        provision.build = Build(self._tools, TaskDirectory(self._root / name), cache, recipe, provision.limits)
        if not provision.waiters:
            provision.build.stop()
        logger.info("building a Python environment", environment=name)
        await provision.build.run()
        ready = _Ready(FORMAT, recipe.key, await off_loop(_fingerprint, self._root / name))
        await off_loop(files.replace, self._root / name / _READY, msgspec.json.encode(ready))
        return name


def _venv_of(path: Path) -> Path:
    return TaskDirectory(path).shared_work() / VENV


def _read_ready(path: Path) -> _Ready | None:
    with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
        ready = msgspec.json.decode((path / _READY).read_bytes(), type=_Ready)
        return ready if ready.version == FORMAT else None
    return None


def _is_intact(path: Path) -> bool:
    ready = _read_ready(path)
    return ready is not None and ready.fingerprint == _fingerprint(path) and (_venv_of(path) / "bin/python").exists()


def _fingerprint(path: Path) -> str:
    """Return a hash that changes if a file of an environment is added, changed or deleted, or if it is moved.

    Bytecode is left out, because Python and libraries such as Numba add to it in ordinary use.
    """
    digest = sha256()
    for folder, folders, names in walk(_venv_of(path)):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        digest.update(os.fsencode("\0".join((folder, *folders, ""))))
        for name in sorted(names):
            with contextlib.suppress(OSError):  # A file that has just gone changes the hash by its absence.
                found = os.lstat(os.path.join(folder, name))
                digest.update(b"%b\0%d %d\0" % (os.fsencode(name), found.st_size, found.st_ctime_ns))
    return digest.hexdigest()


def _open_cache(directory: TaskDirectory, user: LaunchUser | None) -> Path:
    """Return the folder of a user's cache, making it if it is missing or a cleaner of /var/tmp has deleted it."""
    directory.path.parent.mkdir(mode=0o700, exist_ok=True)
    directory.path.mkdir(mode=0o700, exist_ok=True)
    folder = directory.shared_work()
    if not ((directory.path / _READY).exists() and folder.is_dir() and folder.parent.lstat().st_uid == os.geteuid()):
        directory.clear_work(shared=user is not None)
        if user:
            os.chown(directory.shared_work(), user.uid, user.gid)
    (directory.path / _READY).touch()
    return directory.shared_work()


async def _delete(directory: TaskDirectory) -> None:
    """Delete an environment or a cache, after stopping any build that an earlier daemon left running in it."""
    logger.info("deleting an unused Python environment or cache", name=directory.path.name)
    try:
        (directory.path / _READY).unlink(missing_ok=True)
        await orphans.stop(directory, with_strays=True)
        await off_loop(directory.remove)
    except OSError as error:
        logger.warning("cannot delete a Python environment", name=directory.path.name, cause=str(error))

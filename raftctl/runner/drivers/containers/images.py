"""Pulls and inspects the images on this node.

A job's tag is resolved once for each iteration of the job, so a rerun gets whatever has been pushed since.
"""

import asyncio
import contextlib
import platform
import weakref
from collections.abc import Hashable
from hashlib import sha256
from typing import NamedTuple, TypeVar

import msgspec

from raftctl.runner.drivers.containers.containerd import Containerd
from raftctl.runner.drivers.containers.hosts import RegistryHosts
from raftctl.runner.drivers.programs import ProgramFailed
from statemachine.client.oci import types as oci
from statemachine.kernel.errors import Conflict, Denied, Rejected
from statemachine.model.containers.image_names import Reference
from statemachine.model.jobs.tasks import Task

T = TypeVar("T")
_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm", "i686": "386"}.get(
    platform.machine(), platform.machine()
)
_CACHE_SIZE = 256
_RETRY_AFTER = 2.0
"""For this long after a pull has failed, other tasks that need the image get the same result without a new pull."""


class Image(NamedTuple):
    """An image that has been pulled: its snapshot, its default settings, and any note for the task's report."""

    snapshot: str
    """containerd's name for its top layer."""
    defaults: oci.Defaults
    note: str | None = None


class ImageStore:
    """Pulls images one at a time for each name, and caches the results."""

    def __init__(self, containerd: Containerd, hosts: RegistryHosts) -> None:
        self._containerd, self._hosts = containerd, hosts
        self._cache: dict[Hashable, tuple[Image | str, float]] = {}
        """Each image, or the error of its pull, with the time at which the entry expires."""
        self._pull_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def get(self, task: Task, job_id: str, name: str) -> Image:
        """Return the image for a task, pulling it unless that was done for the same iteration of the job."""
        now, key = asyncio.get_running_loop().time, _key(task, job_id, name)
        async with self._pull_locks.setdefault(name, asyncio.Lock()):
            if key not in self._cache or self._cache[key][1] < now():
                try:
                    image = await self._fetch(task.id, Reference.parse(name))
                    self._cache[key] = image, now() + (_RETRY_AFTER if image.note else float("inf"))
                except Denied:  # A denial concerns this task or this node, so it is not cached.
                    raise
                except Rejected as error:
                    self._cache[key] = f"cannot pull {name}: {error}", now() + _RETRY_AFTER
            answer, _ = self._cache[key]
        if len(self._cache) > _CACHE_SIZE:
            del self._cache[next(iter(self._cache))]
        if isinstance(answer, str):
            raise Conflict(answer)
        return answer

    def forget(self, task: Task, job_id: str, name: str) -> None:
        """Drop a cached result, so that the next `get` pulls the image again."""
        self._cache.pop(_key(task, job_id, name), None)

    async def _fetch(self, task: str, name: Reference) -> Image:
        """Pull an image. If its registry can't be reached, fall back on this node's earlier copy."""
        if name.digest and (image := await self._local(name)):
            return image
        try:
            async with self._hosts.pull_options(task, name) as options:
                await self._containerd.pull(str(name), *options)
        except Denied:
            raise
        except Rejected as error:
            cause = " ".join(str(error).removeprefix(f'failed to resolve reference "{name}": ').split())
            if cause.endswith(": not found") and "platform" not in cause:
                raise Conflict("its registry has no such image") from None
            if not _is_outage(error) or (image := await self._local(name)) is None:
                raise Conflict(cause) from None
            return image._replace(note=f"it ran this node's earlier copy of {name}, because: {cause}")
        if (image := await self._local(name)) is None:
            raise Conflict(f"it has no layers for linux/{_ARCHITECTURE}")
        return image

    async def _local(self, name: Reference) -> Image | None:
        listing = await self._containerd.ctr("images", "ls", f'name=="{name}"')
        rows = [row for row in map(str.split, listing.decode(errors="replace").splitlines()) if row[:1] == [str(name)]]
        return await self._read(rows[0][2]) if rows else None

    async def _read(self, digest: str) -> Image | None:
        manifest = await self._document(digest, oci.Manifest)
        for inner in manifest.manifests:
            if inner.platform in (None, oci.Platform(_ARCHITECTURE, "linux")):
                with contextlib.suppress(ProgramFailed):  # Of several variants, only the best was pulled.
                    return await self._read(inner.digest)
        config = await self._document(manifest.config.digest, oci.ImageConfig) if manifest.config else None
        if config is None or config.architecture not in ("", _ARCHITECTURE) or not config.rootfs.diff_ids:
            return None
        chain, *upper = config.rootfs.diff_ids
        for layer in upper:
            chain = f"sha256:{sha256(f'{chain} {layer}'.encode()).hexdigest()}"
        return Image(chain, config.config or oci.Defaults())

    async def _document(self, digest: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(await self._containerd.ctr("content", "get", digest), type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Conflict(f"it is malformed: {error}") from None


def _key(task: Task, job_id: str, name: str) -> Hashable:
    return name, job_id, task.template or task.iteration


def _is_outage(error: Rejected) -> bool:
    """Return whether a pull failed because the registry is unavailable, and not because it refused."""
    return not isinstance(error, ProgramFailed) or "failed to do request" in str(error) or ": 50" in str(error)

"""`cluster.images`: what is in the cluster's own registry."""

import asyncio
import builtins
import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from statemachine.client.api.disks import AsyncDisks
from statemachine.client.api.jobs import AsyncJobs
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.retry import after_a_change
from statemachine.client.sync import Blocking, blocking
from statemachine.kernel.errors import Conflict, Error, Invalid, Timeout
from statemachine.kernel.public import public
from statemachine.model.cluster import record as cluster
from statemachine.model.containers import registries
from statemachine.model.containers.image_names import CLUSTER_HOST, Reference
from statemachine.protocol.requests.cluster import OpenRegistry
from statemachine.runtime.concurrency import off_loop, race

if TYPE_CHECKING:
    from statemachine.client.oci.registry import RegistryClient
_START_TIMEOUT = 30.0


@public
class ImageInfo(msgspec.Struct, frozen=True):
    name: str
    """What a job's `image` takes."""
    digest: str
    size: int
    """Of its layers, as they are stored."""


class AsyncImages:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    async def push(
        self,
        archive: str | os.PathLike[str],
        name: str,
        *,
        on_progress: Callable[[int, int], object] = lambda _sent, _total: None,
    ) -> ImageInfo:
        """Load an OCI layout, or a tar of one or from `docker save`. The tag moves only once all of it is there."""
        from statemachine.client.oci import archive as oci_archive

        reference = Reference.parse(name)
        if reference.host != CLUSTER_HOST or reference.tag is None or reference.digest:
            raise Invalid(f"an image is pushed under a name such as {CLUSTER_HOST}/web:1.4, and not {name[:200]!r}")
        sent, abandoned = 0, threading.Event()

        def note(more: int) -> None:
            nonlocal sent
            if abandoned.is_set():
                raise Error("the push was interrupted")
            on_progress(sent := sent + more, total)

        async def stand_by() -> None:
            try:
                await asyncio.Event().wait()
            finally:
                abandoned.set()

        await self._open(reference.repository, push=True)  # A refusal should not wait for the archive to be read.
        with contextlib.ExitStack() as stack:
            *parts, top = await off_loop(stack.enter_context, oci_archive.reading(Path(archive), reference))
            total = sum(part.descriptor.size for part in parts)
            for part in parts:
                link = await self._open(reference.repository, push=True)
                await race(off_loop(link.upload, reference.repository, part, note), stand_by())
                abandoned.clear()
            link = await self._open(reference.repository, push=True)
            await off_loop(link.put_manifest, reference.repository, reference.tag, top)
        return await off_loop(_describe, link, reference.repository, reference.tag)

    async def list(self) -> builtins.list[ImageInfo]:
        found = []
        for repository in await off_loop((await self._open()).repositories):
            link = await self._open(repository)
            for tag in await off_loop(link.tags, repository):
                found.append(await off_loop(_describe, link, repository, tag))
        return found

    async def _open(self, *repositories: str, push: bool = False) -> "RegistryClient":
        from statemachine.client.oci.registry import RegistryClient

        return RegistryClient(await self._caller.request(OpenRegistry(repositories, push)))


class Images(Blocking[AsyncImages]):
    """The blocking form of `AsyncImages`."""

    push = blocking(AsyncImages.push)
    list = blocking(AsyncImages.list)


def _describe(link: "RegistryClient", repository: str, tag: str) -> ImageInfo:
    digest, top = link.manifest(repository, tag)
    manifests = [top, *(link.manifest(repository, each.digest)[1] for each in top.manifests)]
    size = sum(layer.size for manifest in manifests for layer in manifest.layers)
    return ImageInfo(f"{CLUSTER_HOST}/{repository}:{tag}", digest, size)


class AsyncRegistry:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    async def enable(self, *, disk: str | None = None, node: str | None = None) -> bool:
        """Run the registry as the service `cluster-registry`, and wait until it is healthy.

        It keeps its images on `disk`. With none, a dir disk of its own is made, on `node`. Returns whether anything
        has changed.
        """
        from transports.certificates import Authority

        if disk is not None and node is not None:
            raise Invalid("the registry runs where its disk is, so give a disk or a node, not both")
        own, jobs = self._caller.anew(), AsyncJobs(self._caller)
        disk = disk or await own.read(registries.disk_of_registry) or registries.JOB
        known = [each.name for each in await AsyncDisks(own).list()]
        if node is not None or (disk == registries.JOB and disk not in known):
            await AsyncDisks(own).create(disk, node=node)
        changed = await own.call(registries.enable, disk, cluster.StoredAuthority(*Authority.create(CLUSTER_HOST)))
        with after_a_change():
            if hopeless := (await jobs.why(registries.JOB)).warning:
                raise Conflict(f"the registry is enabled, but {hopeless}")
            with contextlib.suppress(Timeout):
                await jobs.wait(registries.JOB, _START_TIMEOUT)
            if not (found := await jobs.inspect(registries.JOB)).healthy:
                raise Conflict(f"the registry is enabled, but is not healthy yet: {found.reason}")
        return changed

    async def login(
        self, host: str, *, username: str = "", password: str = "", ca: str = "", plain_http: bool = False
    ) -> bool:
        """Say how nodes pull from another registry. `ca` is a certificate in PEM. Returns whether that is new."""
        if ca and "-----BEGIN CERTIFICATE-----" not in ca:
            raise Invalid("a registry's CA must be a certificate in PEM")
        return await self._caller.call(registries.log_in, host, registries.Login(username, password, ca, plain_http))

    async def logout(self, host: str) -> None:
        await self._caller.call(registries.log_out, host)


class Registry(Blocking[AsyncRegistry]):
    """The blocking form of `AsyncRegistry`."""

    enable = blocking(AsyncRegistry.enable)
    login = blocking(AsyncRegistry.login)
    logout = blocking(AsyncRegistry.logout)

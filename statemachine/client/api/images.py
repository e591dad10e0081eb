"""`cluster.images` and `cluster.registry`: the cluster's own registry, its images, and logins for other registries."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from statemachine.client.api.base import Api
from statemachine.client.api.disks import AsyncDisks
from statemachine.client.api.jobs import AsyncJobs
from statemachine.client.oci import archive as oci_archive
from statemachine.client.oci.registry import RegistryClient
from statemachine.client.rpc.retry import after_write
from statemachine.client.sync import Blocking, blocking
from statemachine.kernel.errors import Conflict, Error, Invalid, Timeout
from statemachine.kernel.public import public
from statemachine.model.cluster import record as cluster
from statemachine.model.containers import registries
from statemachine.model.containers.image_names import CLUSTER_HOST, Reference
from statemachine.protocol.requests.cluster import OpenRegistry
from statemachine.runtime.concurrency import off_loop, race

_START_TIMEOUT = 30.0


@public
class ImageInfo(msgspec.Struct, frozen=True):
    """An image in the cluster's registry."""

    name: str
    """The full reference, which a job gives as its `image`."""
    digest: str
    size: int
    """The total size of the image's layers as they are stored, in bytes."""
    platforms: tuple[str, ...] = ()
    """The platforms that the image can run on, such as `linux/arm64`."""


class AsyncImages(Api):
    """Pushes and lists the images in the cluster's registry."""

    async def push(
        self,
        archive: str | os.PathLike[str],
        name: str,
        *,
        on_progress: Callable[[int, int], object] = lambda _sent, _total: None,
    ) -> ImageInfo:
        """Push an image from an OCI layout, a tar file of one, or the output of `docker save`.

        The tag is set last, once the whole image has been uploaded.
        """
        reference = Reference.parse(name)
        if reference.host != CLUSTER_HOST or reference.tag is None or reference.digest:
            raise Invalid(f"an image is pushed under a name such as {CLUSTER_HOST}/web:1.4, and not {name[:200]!r}")
        sent, abandoned = 0, threading.Event()

        def on_sent(more: int) -> None:
            nonlocal sent
            if abandoned.is_set():
                raise Error("the push was interrupted")
            on_progress(sent := sent + more, total)

        async def abort_on_cancel() -> None:
            try:
                await asyncio.Event().wait()
            finally:
                abandoned.set()

        await self._open(reference.repository, push=True)  # A refusal should not wait for the archive to be read.
        with contextlib.ExitStack() as stack:
            *parts, top = await off_loop(stack.enter_context, oci_archive.reading(Path(archive), reference))
            total = sum(part.descriptor.size for part in parts)
            for part in parts:
                registry = await self._open(reference.repository, push=True)
                await race(off_loop(registry.upload, reference.repository, part, on_sent), abort_on_cancel())
                abandoned.clear()
            registry = await self._open(reference.repository, push=True)
            await off_loop(registry.put_manifest, reference.repository, reference.tag, top)
        return await off_loop(_describe, registry, reference.repository, reference.tag)

    async def list(self) -> list[ImageInfo]:
        """Return every tagged image in the cluster's registry."""
        found = []
        for repository in await off_loop((await self._open()).repositories):
            registry = await self._open(repository)
            for tag in await off_loop(registry.tags, repository):
                found.append(await off_loop(_describe, registry, repository, tag))
        return found

    async def _open(self, *repositories: str, push: bool = False) -> RegistryClient:
        """Return a registry client with a new token for these repositories, or for the catalog if none is given."""
        return RegistryClient(await self._caller.request(OpenRegistry(repositories, push)))


class Images(Blocking[AsyncImages]):
    """The blocking form of `AsyncImages`."""

    push = blocking(AsyncImages.push)
    list = blocking(AsyncImages.list)


def _describe(registry: RegistryClient, repository: str, tag: str) -> ImageInfo:
    digest, top = registry.manifest(repository, tag)
    manifests = [top, *(registry.manifest(repository, each.digest)[1] for each in top.manifests)]
    size = sum(layer.size for manifest in manifests for layer in manifest.layers)
    platforms = (registry.platform(repository, each.config) for each in manifests if each.config)
    names = dict.fromkeys(str(each) for each in platforms if each.is_runnable and str(each))
    return ImageInfo(f"{CLUSTER_HOST}/{repository}:{tag}", digest, size, tuple(names))


class AsyncRegistry(Api):
    """Enables the cluster's own registry, and stores the logins for other registries."""

    async def enable(self, *, disk: str | None = None, node: str | None = None) -> bool:
        """Run the registry as the service `cluster-registry`, and wait until it is healthy.

        The images are stored on `disk`. Without `disk`, a dir disk is created for them on `node`. Returns whether
        anything changed.
        """
        from transports.certificates import Authority

        if disk is not None and node is not None:
            raise Invalid("the registry runs where its disk is, so give a disk or a node, not both")
        own, jobs = self._caller.without_request_id(), AsyncJobs(self._caller)
        disk = disk or await own.read(registries.disk_of_registry) or registries.JOB
        known = [each.name for each in await AsyncDisks(own).list()]
        if node is not None or (disk == registries.JOB and disk not in known):
            await AsyncDisks(own).create(disk, node=node)
        changed = await own.call(registries.enable, disk, cluster.StoredAuthority(*Authority.create(CLUSTER_HOST)))
        with after_write():
            if warning := (await jobs.why(registries.JOB)).warning:
                raise Conflict(f"the registry is enabled, but {warning}")
            with contextlib.suppress(Timeout):
                await jobs.wait(registries.JOB, _START_TIMEOUT)
            if not (found := await jobs.inspect(registries.JOB)).healthy:
                raise Conflict(f"the registry is enabled, but is not healthy yet: {found.reason}")
        return changed

    async def login(
        self, host: str, *, username: str = "", password: str = "", ca: str = "", plain_http: bool = False
    ) -> bool:
        """Store how nodes pull from the registry at `host`, and return whether that changed. `ca` is in PEM."""
        if ca and "-----BEGIN CERTIFICATE-----" not in ca:
            raise Invalid("a registry's CA must be a certificate in PEM")
        return await self._caller.call(registries.log_in, host, registries.Login(username, password, ca, plain_http))

    async def logout(self, host: str) -> None:
        """Remove the stored login for the registry at `host`."""
        await self._caller.call(registries.log_out, host)


class Registry(Blocking[AsyncRegistry]):
    """The blocking form of `AsyncRegistry`."""

    enable = blocking(AsyncRegistry.enable)
    login = blocking(AsyncRegistry.login)
    logout = blocking(AsyncRegistry.logout)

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

from statemachine.client.rpc.client import Caller
from statemachine.kernel.errors import Error, Invalid
from statemachine.kernel.public import public
from statemachine.model.containers.image_names import CLUSTER_HOST, Reference
from statemachine.protocol.requests.cluster import OpenRegistry
from statemachine.runtime.concurrency import off_loop, race

if TYPE_CHECKING:
    from statemachine.client.oci.registry import RegistryClient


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


def _describe(link: "RegistryClient", repository: str, tag: str) -> ImageInfo:
    digest, top = link.manifest(repository, tag)
    manifests = [top, *(link.manifest(repository, each.digest)[1] for each in top.manifests)]
    size = sum(layer.size for manifest in manifests for layer in manifest.layers)
    return ImageInfo(f"{CLUSTER_HOST}/{repository}:{tag}", digest, size)

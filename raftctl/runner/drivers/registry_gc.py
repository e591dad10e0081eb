"""Deletes what no tag and no job needs from the storage of the cluster's registry, while the registry keeps serving.

The registry's own `garbage-collect` cannot be used. It would delete an untagged image that a job names by digest, and
in version 2 also the platforms of every multi-platform image.

The storage has one file for each blob, and in each repository a *link* to each manifest and layer that belongs to it.
A collection marks what the tags and the jobs lead to. It then deletes the other manifests' links, the other layers'
links and the unlinked blobs, in that order, so that an interruption leaves no image with a part missing. It deletes
only while it holds the cluster's permission, which excludes every push (`model/containers/images.py`).
"""

import asyncio
import contextlib
import os
import re
import secrets
import shutil
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from raftctl.runner.drivers.image_gc import ImageCollector
from statemachine.client.api.sessions import suspend_aware_clock
from statemachine.client.oci import types as oci
from statemachine.client.rpc.client import Caller
from statemachine.kernel.errors import Conflict, Error
from statemachine.model.containers import images
from statemachine.model.containers.image_names import CLUSTER_HOST, DIGEST
from statemachine.model.containers.images import Outcome
from statemachine.protocol.requests.runner_commands import runner_command
from statemachine.runtime.concurrency import off_loop, running

_TOP = "docker/registry/v2"
_BLOB = re.compile(rf"{_TOP}/blobs/sha256/[0-9a-f]{{2}}/(?P<hash>[0-9a-f]{{64}})")
_LINK = re.compile(
    rf"{_TOP}/repositories/(?P<repository>.+?)/(?:_manifests/tags/[^/]+/current"
    r"|(?P<kind>_layers|_manifests/revisions|_manifests/tags/[^/]+/index)/sha256/(?P<hash>[0-9a-f]{64}))"
)
_KEEP_UPLOADS = 3600.0
"""How long a layer that no manifest has ever named is kept, so that an interrupted push can go on where it stopped."""


@dataclass
class Repository:
    """The digests that one repository links to."""

    tagged: set[str] = field(default_factory=set)
    manifests: set[str] = field(default_factory=set)
    recent_layers: set[str] = field(default_factory=set)
    """The layers that were linked within `_KEEP_UPLOADS`."""
    links: list[tuple[str, Path]] = field(default_factory=list)
    """Each link's digest and folder, with those of manifests first."""


class Storage:
    """The content of the registry's disk at one moment. Its methods block, and follow no symbolic link."""

    def __init__(self, disk: Path) -> None:
        self.repositories: dict[str, Repository] = defaultdict(Repository)
        self._blobs: dict[str, Path] = {}
        self._recent_blobs: set[str] = set()
        self._references: dict[str, tuple[list[str], list[str]]] = {}
        self._now = time.time()
        for folder, folders, names in os.walk(disk, onerror=_raise_unless_gone):
            folders[:] = [name for name in folders if name not in ("_uploads", "lost+found")]
            if any(os.path.islink(os.path.join(folder, name)) for name in folders + names):
                raise Conflict(f"its disk has a symbolic link in {os.path.relpath(folder, disk)}")
            with contextlib.suppress(FileNotFoundError):
                self._note(Path(folder), os.path.relpath(folder, disk), names)

    def untagged(self) -> list[str]:
        """Return the full names of the manifests that no tag leads to."""
        return [
            _name(name, digest)
            for name, repository in self.repositories.items()
            for digest in repository.manifests - self._reachable(repository.tagged)
        ]

    def garbage(self, doomed: set[str]) -> tuple[int, list[Path]]:
        """Return how many images go with these untagged manifests, and the folders to delete, in a safe order."""
        count, folders, kept, unlinked = 0, list[Path](), set[str](), set[str]()
        for name, repository in self.repositories.items():
            roots = repository.tagged | {each for each in repository.manifests if _name(name, each) not in doomed}
            marked = self._reachable(roots)
            gone = repository.manifests - marked
            marked |= repository.recent_layers - self._reachable(gone)
            count += len(gone.difference(*(self._references_of(each)[0] for each in gone)))
            folders += (folder for digest, folder in repository.links if digest not in marked)
            unlinked.update(digest for digest, _ in repository.links if digest not in marked)
            kept |= marked
        kept |= self._recent_blobs - unlinked
        return count, folders + [folder for digest, folder in self._blobs.items() if digest not in kept]

    def _note(self, folder: Path, path: str, names: list[str]) -> None:
        if blob := _BLOB.fullmatch(path):
            self._blobs[digest := f"sha256:{blob['hash']}"] = folder
            if self._is_recent(folder):
                self._recent_blobs.add(digest)
        elif link := _LINK.fullmatch(path):
            repository, digest = self.repositories[link["repository"]], f"sha256:{link['hash']}"
            if link["kind"] is None:
                repository.tagged.add(_target_of(folder / "link"))
            elif link["kind"] == "_layers":
                repository.links.append((digest, folder))
                if self._is_recent(folder):
                    repository.recent_layers.add(digest)
            else:
                repository.links.insert(0, (digest, folder))
                if link["kind"] == "_manifests/revisions" and "link" in names:
                    repository.manifests.add(digest)

    def _is_recent(self, folder: Path) -> bool:
        return self._now - folder.stat().st_mtime < _KEEP_UPLOADS

    def _reachable(self, manifests: Iterable[str]) -> set[str]:
        """Return these manifests, and all the manifests and blobs that they lead to."""
        pending, seen, blobs = list(manifests), set[str](), set[str]()
        while pending:
            if (digest := pending.pop()) not in seen:
                seen.add(digest)
                pending += self._references_of(digest)[0]
                blobs.update(self._references_of(digest)[1])
        return seen | blobs

    def _references_of(self, digest: str) -> tuple[list[str], list[str]]:
        """Return the manifests and the blobs that a manifest names. If that is not certain, nothing may be deleted."""
        if digest not in self._references and digest in self._blobs:
            try:
                manifest = msgspec.json.decode(_read(self._blobs[digest] / "data"), type=oci.Manifest)
                if manifest.schema_version != 2:
                    raise ValueError("it is not of version 2")
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                raise Conflict(f"its manifest {digest} cannot be read: {error}") from None
            blobs = [each.digest for each in (manifest.config, *manifest.layers) if each]
            self._references[digest] = [each.digest for each in manifest.manifests], blobs
        return self._references.get(digest, ([], []))


class RegistryCollector(ImageCollector):
    """Collects the registry's storage. `disk` is its folder while the registry's task runs on this node."""

    is_registry = True

    def __init__(self, caller: Caller, record: Path) -> None:
        super().__init__(caller, record)
        self.disk: Path | None = None

    def folder(self) -> Path | None:
        return self.disk

    async def collect(self, keep: float) -> Outcome:
        if (disk := self.disk) is None or not (await self._garbage(disk, keep))[1]:  # Then no push has to wait.
            return Outcome(freed=0)
        async with self._excluding_pushes() as is_permitted:
            count, folders = await self._garbage(disk, keep)
            freed = 0
            for folder in folders:
                if not (is_permitted() and self.disk == disk):
                    raise Conflict("the collection was interrupted")
                freed += await off_loop(_delete, folder)
        return Outcome(count, freed)

    async def _garbage(self, disk: Path, keep: float) -> tuple[int, list[Path]]:
        storage = await off_loop(Storage, disk)
        unneeded = await self.unneeded(await off_loop(storage.untagged))
        return await off_loop(storage.garbage, await self.due(unneeded, keep, {}))

    @contextlib.asynccontextmanager
    async def _excluding_pushes(self) -> AsyncIterator[Callable[[], bool]]:
        """Hold the permission to collect, and yield a function that says whether it has been held without a break.

        The permission is trusted for only half of its time, so that a deletion that has begun can finish.
        """
        name, valid_until = secrets.token_hex(8), 0.0

        async def hold() -> float:
            asked_at = suspend_aware_clock()
            await self._caller.request(runner_command(images.hold_collection, name))
            return asked_at + images.COLLECTION_TTL / 2

        async def renew() -> None:
            nonlocal valid_until
            while True:
                await asyncio.sleep(images.COLLECTION_TTL / 8)
                extended = await hold()
                if suspend_aware_clock() >= valid_until:
                    return
                valid_until = extended

        valid_until = await hold()
        try:
            async with running(renew()):
                yield lambda: suspend_aware_clock() < valid_until
        except Exception:
            await self._release(name)
            raise
        await self._release(name)

    async def _release(self, name: str) -> None:
        """End the permission early. A daemon that is stopping does not wait for this, and leaves it to expire."""
        with contextlib.suppress(Error):
            await self._caller.request(runner_command(images.end_collection, name))


def _name(repository: str, digest: str) -> str:
    return f"{CLUSTER_HOST}/{repository}@{digest}"


def _target_of(link: Path) -> str:
    if not DIGEST.fullmatch(digest := _read(link).decode(errors="replace")):
        raise Conflict(f"its tag {link.parent.parent.name} is damaged")
    return digest


def _read(path: Path) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        return file.read(oci.MAX_DOCUMENT) or b""


def _delete(folder: Path) -> int:
    """Delete the folder of a link or a blob, and return the size of the blob."""
    size = 0
    with contextlib.suppress(FileNotFoundError):
        size = (folder / "data").lstat().st_size
    shutil.rmtree(folder)
    return size


def _raise_unless_gone(error: OSError) -> None:
    """Raise an error from listing a folder, because a tag that was overlooked would lose its image."""
    if not isinstance(error, FileNotFoundError):
        raise error

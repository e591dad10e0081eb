"""Reads an image from an OCI layout or a Docker archive. Nothing is unpacked, so no member's name becomes a path."""

import contextlib
import functools
import gzip
import hashlib
import io
import lzma
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, TypeVar

import msgspec

from statemachine.client.oci import types as oci
from statemachine.client.oci.types import Descriptor, Manifest
from statemachine.kernel.errors import Invalid
from statemachine.model.containers.image_names import Reference

T = TypeVar("T")
_Opener = Callable[[str], IO[bytes] | None]
_Entry = tuple[Descriptor, dict[str, Any]]
"""One entry of an index, both decoded and with all of its fields."""
_BROKEN = tarfile.TarError, EOFError, zlib.error, lzma.LZMAError
_MAX_NESTING, _MAX_PARTS = 3, 10_000
_REFERENCE, _FULL_NAME = "org.opencontainers.image.ref.name", "io.containerd.image.name"


class Part(NamedTuple):
    """One blob or manifest of an image: its descriptor, and an open file with its content."""

    descriptor: Descriptor
    content: IO[bytes]


class _Saved(msgspec.Struct, rename="pascal"):
    """One image's entry in the `manifest.json` of a Docker archive."""

    config: str
    layers: list[str] | None = None
    repo_tags: list[str] | None = None


@contextlib.contextmanager
def reading(path: Path, wanted: Reference) -> Iterator[list[Part]]:
    """Open an archive, and give the parts of the wanted image in upload order, with the top manifest last.

    Each part comes before the manifest that refers to it.
    """
    with contextlib.ExitStack() as stack:
        try:
            parts = _Archive(_opener(path, stack), stack).parts(wanted)
        except OSError as error:
            raise Invalid(f"cannot read {path}: {error.strerror or error}") from None
        except (ValueError, msgspec.DecodeError, RecursionError, *_BROKEN) as error:
            cause = "it is damaged, cut short, or not a tar file" if isinstance(error, _BROKEN) else error
            raise Invalid(f"{path} is not an OCI or Docker archive that can be pushed: {cause}") from None
        yield parts


def _opener(path: Path, stack: contextlib.ExitStack) -> _Opener:
    if path.is_dir():

        @functools.cache
        def open_file(name: str) -> IO[bytes] | None:
            return stack.enter_context((path / name).open("rb")) if _is_file_in(path, name) else None

        return open_file
    archive = stack.enter_context(tarfile.open(path))  # noqa: SIM115 - the stack closes it
    members = {PurePosixPath(member.name): member for member in archive}

    def open_member(name: str) -> IO[bytes] | None:
        with contextlib.suppress(KeyError):  # Also for a link to what is not in the archive.
            return archive.extractfile(members[PurePosixPath(name)])
        return None

    return open_member


def _is_file_in(folder: Path, name: str) -> bool:
    return (folder / name).is_file() and (folder / name).resolve().is_relative_to(folder.resolve())


class _Archive:
    """Collects one image's parts from an archive, and verifies their digests."""

    def __init__(self, opener: _Opener, stack: contextlib.ExitStack) -> None:
        self._opener, self._stack = opener, stack
        self._parts: dict[str, Part] = {}

    def parts(self, wanted: Reference) -> list[Part]:
        """Return the parts of the wanted image.

        `docker save` may write both formats. Its `manifest.json` names one platform at most, so `index.json` is used
        if that has several. Otherwise `manifest.json` is, because the layers that it names get compressed.
        """
        has_docker_format = self._opener("manifest.json") is not None
        listed = self._listed(wanted, is_optional=has_docker_format)
        if has_docker_format and len(listed) <= 1 and not any(each.media_type in oci.INDEXES for each, _ in listed):
            saved = self._document("manifest.json", list[_Saved])
            self._convert(_choose([(each.repo_tags or [], each) for each in saved], wanted))
        elif len(listed) > 1:
            self._gather_index({"schemaVersion": 2, "mediaType": oci.INDEX}, listed, _MAX_NESTING)
        else:
            self._gather(listed[0][0], _MAX_NESTING)
        return list(self._parts.values())

    def _listed(self, wanted: Reference, *, is_optional: bool) -> list[_Entry]:
        """Return the wanted image's entries in `index.json`. It may have one for each platform, and several names."""
        try:
            by_name: dict[str, dict[str, _Entry]] = {}
            for entry in self._entries("index.json")[1]:
                name = entry[0].annotations.get(_FULL_NAME) or entry[0].annotations.get(_REFERENCE, "")
                by_name.setdefault(name if name or entry[0].platform else entry[0].digest, {})[entry[0].digest] = entry
            images: dict[tuple[str, ...], tuple[list[str], list[_Entry]]] = {}
            for name, entries in by_name.items():
                images.setdefault(tuple(entries), ([], list(entries.values())))[0].append(name)
            chosen = _choose(list(images.values()), wanted)
            if len(chosen) > 1 and len({str(each.platform) for each, _ in chosen if each.platform}) < 2:
                raise ValueError(f"it holds {len(chosen)} images with one name, which are not for different platforms")
        except (ValueError, msgspec.DecodeError):
            if not is_optional:
                raise
            return []
        return chosen

    def _entries(self, name: str) -> tuple[dict[str, Any], list[_Entry]]:
        """Return an index, and its entries."""
        descriptors, index = self._document(name, Manifest).manifests, self._document(name, dict[str, Any])
        return index, list(zip(descriptors, index.get("manifests", ()), strict=True))

    def _gather(self, descriptor: Descriptor, depth: int) -> Descriptor:
        """Add a part after those that it refers to. Return its descriptor, which is new if an index was shortened."""
        if descriptor.digest in self._parts:
            return descriptor
        if descriptor.media_type in oci.MANIFESTS and (not depth or len(self._parts) > _MAX_PARTS):
            raise ValueError("its manifests are nested too deeply, or are too many")
        part = part_of(descriptor.media_type, self._open(name := _place(descriptor)))
        if part.descriptor.digest != descriptor.digest:
            raise ValueError(f"{name} does not match its digest")
        if descriptor.media_type in oci.INDEXES:
            return self._gather_index(*self._entries(name), depth - 1, part)
        if descriptor.media_type in oci.MANIFESTS:
            manifest = self._document(name, Manifest)
            for inner in filter(None, (manifest.config, *manifest.layers)):
                self._gather(inner, depth - 1)
        self._parts[descriptor.digest] = part
        return descriptor

    def _gather_index(
        self, index: dict[str, Any], entries: list[_Entry], depth: int, original: Part | None = None
    ) -> Descriptor:
        """Add an index and its platforms. Those that `docker save` has listed but not saved are taken out of it."""
        saved = [entry for entry in entries if self._is_saved(entry[0])]
        if all(each.platform and not each.platform.is_runnable for each, _ in saved):
            raise ValueError("it has the layers of none of the platforms that it lists")
        gathered = [(self._gather(descriptor, depth), fields) for descriptor, fields in saved]
        if original is None or gathered != entries:
            kept = [fields | {"digest": each.digest, "size": each.size} for each, fields in gathered]
            kind = original.descriptor.media_type if original else oci.INDEX
            original = part_of(kind, io.BytesIO(msgspec.json.encode(index | {"manifests": kept})))
        self._parts[original.descriptor.digest] = original
        return original.descriptor

    def _is_saved(self, descriptor: Descriptor) -> bool:
        """Return whether the archive has a manifest and all of its blobs."""
        if self._opener(name := _place(descriptor)) is None:
            return False
        manifest = self._document(name, Manifest)
        return all(self._opener(_place(each)) for each in (manifest.config, *manifest.layers) if each)

    def _convert(self, saved: _Saved) -> None:
        config = part_of(oci.CONFIG, self._open(saved.config))
        expected = self._document(saved.config, oci.ImageConfig).rootfs.diff_ids
        if len(expected) != len(saved.layers or ()):
            raise ValueError("its layers are not those that its configuration lists")
        layers = [self._layer(name, digest) for name, digest in zip(saved.layers or (), expected, strict=True)]
        manifest = Manifest(2, oci.MANIFEST, config.descriptor, [layer.descriptor for layer in layers])
        for part in (*layers, config, part_of(oci.MANIFEST, io.BytesIO(msgspec.json.encode(manifest)))):
            self._parts[part.descriptor.digest] = part

    def _layer(self, name: str, plain_digest: str) -> Part:
        content = self._open(name)
        for magic, kind in oci.COMPRESSED_LAYERS.items():
            if content.seek(0) == 0 and content.read(len(magic)) == magic:
                return part_of(kind, content)
        if part_of("", content).descriptor.digest != plain_digest:
            raise ValueError(f"{name} does not match its digest")
        packed = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 - the stack closes it
        with gzip.GzipFile("", "wb", compresslevel=3, fileobj=packed, mtime=0) as packing:
            shutil.copyfileobj(content, packing)
        return part_of(oci.GZIP_LAYER, packed)

    def _document(self, name: str, kind: type[T]) -> T:
        data = (content := self._open(name)).read(oci.MAX_DOCUMENT + 1)
        content.seek(0)
        if len(data) > oci.MAX_DOCUMENT:
            raise ValueError(f"{name} is over the limit of 4 MiB")
        return msgspec.json.decode(data, type=kind)

    def _open(self, name: str) -> IO[bytes]:
        if (content := self._opener(name)) is None:
            raise ValueError(f"it has no {name[:200]}")
        return content


def _place(descriptor: Descriptor) -> str:
    return f"blobs/{descriptor.digest.replace(':', '/')}"


def part_of(media_type: str, content: IO[bytes]) -> Part:
    """Return a part with this content, whose digest and size are computed."""
    digest, size = hashlib.sha256(), content.seek(0)
    while data := content.read(2**20):
        digest.update(data)
        size += len(data)
    content.seek(0)
    return Part(Descriptor(media_type, f"sha256:{digest.hexdigest()}", size), content)


def _choose(images: list[tuple[list[str], T]], wanted: Reference) -> T:
    """Return the only image, or else the one whose name, or at least whose tag, matches the name to push it as."""
    if len(images) == 1:
        return images[0][1]
    for ending in (f"/{wanted.repository}:{wanted.tag}", f":{wanted.tag}", f"/{wanted.tag}"):
        if len(found := [image for names, image in images if any(f"/{n}".endswith(ending) for n in names)]) == 1:
            return found[0]
    listed = ", ".join(name[:80] for names, _ in images[:10] for name in names[:3]) or "no names"
    raise ValueError(f"it holds {len(images)} images ({listed}), and not exactly one has the tag {wanted.tag}")

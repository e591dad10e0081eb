"""Reads an image from an OCI layout or a Docker archive. Nothing is unpacked, so no member's name becomes a path."""

import contextlib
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
from typing import IO, NamedTuple, TypeVar

import msgspec

from statemachine.client.oci import types as oci
from statemachine.client.oci.types import Descriptor, Manifest
from statemachine.kernel.errors import Invalid
from statemachine.model.containers.image_names import Reference

T = TypeVar("T")
_Opener = Callable[[str], IO[bytes] | None]
_BROKEN = tarfile.TarError, EOFError, zlib.error, lzma.LZMAError
_MAX_NESTING, _MAX_PARTS = 3, 10_000
_REFERENCE = "org.opencontainers.image.ref.name"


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
        return lambda name: stack.enter_context((path / name).open("rb")) if _is_file_in(path, name) else None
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

        `docker save` may write both formats. Docker's is preferred, as its OCI index may list platforms that it left
        out.
        """
        if self._opener("manifest.json"):
            saved = self._document("manifest.json", list[_Saved])
            self._convert(_choose([(each.repo_tags or [], each) for each in saved], wanted))
        else:
            listed = self._document("index.json", Manifest).manifests
            named = [([name] if (name := each.annotations.get(_REFERENCE)) else [], each) for each in listed]
            self._gather(_choose(named, wanted), _MAX_NESTING)
        return list(self._parts.values())

    def _gather(self, descriptor: Descriptor, depth: int) -> None:
        name = f"blobs/{descriptor.digest.replace(':', '/')}"
        if descriptor.digest in self._parts:
            return
        if descriptor.media_type in oci.MANIFESTS:
            if not depth or len(self._parts) > _MAX_PARTS:
                raise ValueError("its manifests are nested too deeply, or are too many")
            manifest = self._document(name, Manifest)
            for inner in filter(None, (*manifest.manifests, manifest.config, *manifest.layers)):
                self._gather(inner, depth - 1)
        part = _part(descriptor.media_type, self._open(name))
        if part.descriptor.digest != descriptor.digest:
            raise ValueError(f"{name} does not match its digest")
        self._parts[descriptor.digest] = part

    def _convert(self, saved: _Saved) -> None:
        config = _part(oci.CONFIG, self._open(saved.config))
        expected = self._document(saved.config, oci.ImageConfig).rootfs.diff_ids
        if len(expected) != len(saved.layers or ()):
            raise ValueError("its layers are not those that its configuration lists")
        layers = [self._layer(name, digest) for name, digest in zip(saved.layers or (), expected, strict=True)]
        manifest = Manifest(2, oci.MANIFEST, config.descriptor, [layer.descriptor for layer in layers])
        for part in (*layers, config, _part(oci.MANIFEST, io.BytesIO(msgspec.json.encode(manifest)))):
            self._parts[part.descriptor.digest] = part

    def _layer(self, name: str, plain_digest: str) -> Part:
        content = self._open(name)
        for magic, kind in oci.COMPRESSED_LAYERS.items():
            if content.seek(0) == 0 and content.read(len(magic)) == magic:
                return _part(kind, content)
        if _part("", content).descriptor.digest != plain_digest:
            raise ValueError(f"{name} does not match its digest")
        packed = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 - the stack closes it
        with gzip.GzipFile("", "wb", compresslevel=3, fileobj=packed, mtime=0) as packing:
            shutil.copyfileobj(content, packing)
        return _part(oci.GZIP_LAYER, packed)

    def _document(self, name: str, kind: type[T]) -> T:
        if len(data := self._open(name).read(oci.MAX_DOCUMENT + 1)) > oci.MAX_DOCUMENT:
            raise ValueError(f"{name} is over the limit of 4 MiB")
        return msgspec.json.decode(data, type=kind)

    def _open(self, name: str) -> IO[bytes]:
        if (content := self._opener(name)) is None:
            raise ValueError(f"it has no {name[:200]}")
        return content


def _part(media_type: str, content: IO[bytes]) -> Part:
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

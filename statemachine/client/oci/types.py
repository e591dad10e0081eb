"""The JSON documents of an OCI image, with only the fields that raftctl reads."""

from typing import Annotated

import msgspec

from statemachine.model.containers.image_names import DIGEST

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
INDEXES = INDEX, "application/vnd.docker.distribution.manifest.list.v2+json"
MANIFESTS = (
    MANIFEST,
    *INDEXES,
    "application/vnd.docker.distribution.manifest.v2+json",
)
CONFIG = "application/vnd.oci.image.config.v1+json"
GZIP_LAYER = "application/vnd.oci.image.layer.v1.tar+gzip"
COMPRESSED_LAYERS = {b"\x1f\x8b": GZIP_LAYER, b"\x28\xb5\x2f\xfd": "application/vnd.oci.image.layer.v1.tar+zstd"}
"""The media type of a compressed layer, by the magic bytes at its start."""
MAX_DOCUMENT = 4 * 2**20
_Digest = Annotated[str, msgspec.Meta(pattern=rf"^{DIGEST.pattern}\Z")]


class Platform(msgspec.Struct, omit_defaults=True):
    """The CPU architecture and operating system that an image is built for."""

    architecture: str = ""
    os: str = ""
    variant: str = ""

    def __str__(self) -> str:
        return "/".join(filter(None, (self.os, self.architecture, self.variant)))

    @property
    def is_runnable(self) -> bool:
        """Whether this is a real platform. An index lists its attestations under the platform unknown/unknown."""
        return self.os != "unknown"


class Descriptor(msgspec.Struct, rename="camel", omit_defaults=True):
    """A reference to a blob or a manifest, by its digest."""

    media_type: str
    digest: _Digest
    size: int
    platform: Platform | None = None
    annotations: dict[str, str] = {}


class Manifest(msgspec.Struct, rename="camel", omit_defaults=True):
    """An image's manifest or, if it has `manifests`, an index with one manifest for each platform."""

    schema_version: int
    media_type: str = ""
    config: Descriptor | None = None
    layers: list[Descriptor] = []
    manifests: list[Descriptor] = []


class Defaults(msgspec.Struct, rename="pascal"):
    """The user, command and environment that an image gives its containers by default."""

    user: str | None = None
    env: list[str] | None = None
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None
    working_dir: str | None = None
    stop_signal: str | None = None


class Layers(msgspec.Struct):
    """The digests of an image's uncompressed layers, in order."""

    diff_ids: list[_Digest]


class ImageConfig(msgspec.Struct):
    """An image's configuration document."""

    rootfs: Layers
    architecture: str = ""
    config: Defaults | None = None

"""The documents that make up an image, as far as they are read here."""

from typing import Annotated

import msgspec

from statemachine.model.containers.image_names import DIGEST

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
MANIFESTS = (
    MANIFEST,
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
CONFIG = "application/vnd.oci.image.config.v1+json"
GZIP_LAYER = "application/vnd.oci.image.layer.v1.tar+gzip"
COMPRESSED_LAYERS = {b"\x1f\x8b": GZIP_LAYER, b"\x28\xb5\x2f\xfd": "application/vnd.oci.image.layer.v1.tar+zstd"}
"""By how each begins."""
MAX_DOCUMENT = 4 * 2**20
_Digest = Annotated[str, msgspec.Meta(pattern=rf"^{DIGEST.pattern}\Z")]


class Platform(msgspec.Struct):
    architecture: str = ""
    os: str = ""


class Descriptor(msgspec.Struct, rename="camel", omit_defaults=True):
    media_type: str
    digest: _Digest
    size: int
    platform: Platform | None = None
    annotations: dict[str, str] = {}


class Manifest(msgspec.Struct, rename="camel", omit_defaults=True):
    """Of one image or, with `manifests`, of one for each platform."""

    schema_version: int
    media_type: str = ""
    config: Descriptor | None = None
    layers: list[Descriptor] = []
    manifests: list[Descriptor] = []


class Defaults(msgspec.Struct, rename="pascal"):
    user: str | None = None
    env: list[str] | None = None
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None
    working_dir: str | None = None
    stop_signal: str | None = None


class Layers(msgspec.Struct):
    diff_ids: list[_Digest]


class ImageConfig(msgspec.Struct):
    rootfs: Layers
    architecture: str = ""
    config: Defaults | None = None

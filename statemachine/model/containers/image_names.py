"""Parsing the names of container images, by the same rules as Docker."""

import re
from typing import NamedTuple, Self

from statemachine.kernel.errors import Invalid
from statemachine.model.texts import lower_ascii, quoted

CLUSTER_HOST = "cluster.local"
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_HOST = re.compile(r"([a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?|\[[0-9a-f:]{2,45}\])(:[0-9]{1,5})?")
_COMPONENT = re.compile(r"[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*")
_TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


def registry_host(text: str) -> str:
    """Return a registry's HOST or HOST:PORT in its canonical form, or raise `Invalid`."""
    if not _HOST.fullmatch(host := lower_ascii(text)):
        raise Invalid(f"{quoted(text)} is not a registry's HOST or HOST:PORT")
    return "docker.io" if host == "index.docker.io" else host


def is_repository(text: str) -> bool:
    return len(text) <= 255 and all(map(_COMPONENT.fullmatch, text.split("/")))


class Reference(NamedTuple):
    """The parts of an image's full name. It has a tag, a digest, or both."""

    host: str
    repository: str
    tag: str | None
    digest: str | None

    def __str__(self) -> str:
        return f"{self.host}/{self.repository}" + (f"@{self.digest}" if self.digest else f":{self.tag}")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse an image's name. The host defaults to docker.io, and the tag to `latest` if there is no digest."""
        name, at, digest = text.partition("@")
        first, slash, rest = name.partition("/")
        has_host = slash and ("." in first or ":" in first or first == "localhost")
        host, name = (registry_host(first), rest) if has_host else ("docker.io", name)
        repository, colon, tag = name.partition(":")
        is_valid = is_repository(repository) and (not colon or _TAG.fullmatch(tag))
        if not is_valid or (at and not DIGEST.fullmatch(digest)):
            raise Invalid(f"{quoted(text, 200)} is not an image's name in lower case, such as cluster.local/web:1.4")
        if host == "docker.io" and "/" not in repository:
            repository = f"library/{repository}"
        return cls(host, repository, tag or (None if digest else "latest"), digest or None)

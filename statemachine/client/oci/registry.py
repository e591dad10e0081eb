"""A blocking client for the calls of the OCI distribution API that pushing, listing and removing images need."""

import contextlib
import http.client
import io
import secrets
from collections.abc import Callable, Iterator
from typing import IO, TypeVar
from urllib.parse import quote, urlsplit

import msgspec

from statemachine.client.oci import types as oci
from statemachine.client.oci.archive import Part, part_of
from statemachine.kernel.errors import Conflict, NotFound, OutcomeUnknown, Unavailable
from statemachine.model.containers import registries
from statemachine.protocol.requests.cluster import RegistryToken
from transports import tls

T = TypeVar("T")
_TIMEOUT, _CONNECT_TIMEOUT = 300.0, 5.0
_PAGE = 100


class _Catalog(msgspec.Struct):
    repositories: list[str] | None


class _Tags(msgspec.Struct):
    tags: list[str] | None


class RegistryClient:
    """Calls the cluster's registry over HTTPS, with a token that a gateway has signed."""

    def __init__(self, token: RegistryToken) -> None:
        self._token = token

    def upload(self, repository: str, part: Part, on_sent: Callable[[int], object]) -> None:
        """Upload a blob or an untagged manifest, unless the registry has it already."""
        descriptor = part.descriptor
        with contextlib.suppress(NotFound):
            kind = "manifests" if descriptor.media_type in oci.MANIFESTS else "blobs"
            self._call("HEAD", f"/v2/{repository}/{kind}/{descriptor.digest}")
            on_sent(descriptor.size)
            return
        if descriptor.media_type in oci.MANIFESTS:
            self.put_manifest(repository, descriptor.digest, part)
            return
        location = urlsplit(self._call("POST", f"/v2/{repository}/blobs/uploads/")[0].getheader("Location", ""))
        target = f"{location.path}?{location.query}&digest={descriptor.digest}"
        self._call("PUT", target, _pieces(part.content, on_sent), descriptor.size, "application/octet-stream")

    def put_manifest(self, repository: str, name: str, part: Part) -> None:
        """Upload a manifest under `name`, which is a tag or a digest."""
        body, descriptor = _pieces(part.content, lambda _: None), part.descriptor
        self._call("PUT", f"/v2/{repository}/manifests/{name}", body, descriptor.size, descriptor.media_type)

    def untag(self, repository: str, tag: str) -> None:
        """Remove one tag, and leave its image and the image's other tags.

        Version 2 of the registry deletes only a manifest, with all of its tags. So the tag is first moved to an empty
        index that is made for the purpose.
        """
        index = {
            "schemaVersion": 2,
            "mediaType": oci.INDEX,
            "manifests": [],
            "annotations": {"id": secrets.token_hex()},
        }
        placeholder = part_of(oci.INDEX, io.BytesIO(msgspec.json.encode(index)))
        target = f"/v2/{repository}/manifests/{placeholder.descriptor.digest}"
        try:
            with contextlib.suppress(NotFound):  # This shows whether deleting is allowed, before the tag is touched.
                self._call("DELETE", target)
        except Conflict as error:
            raise Conflict(
                f"{error}\nUpgrade the managers and the registry's node, and run `raftctl job rerun {registries.JOB}`."
            ) from None
        self.put_manifest(repository, tag, placeholder)
        try:
            self._call("DELETE", target)
        except Unavailable as error:
            raise OutcomeUnknown(f"the tag may still be listed, without its image: {error}\nRemove it again.") from None

    def repositories(self) -> list[str]:
        found: list[str] = []
        while page := self._get(
            f"/v2/_catalog?n={_PAGE}&last={quote(found[-1] if found else '')}", _Catalog
        ).repositories:
            found += page
            if len(page) < _PAGE:
                break
        return found

    def tags(self, repository: str) -> list[str]:
        with contextlib.suppress(NotFound):  # The repository's only push was interrupted.
            return sorted(self._get(f"/v2/{repository}/tags/list", _Tags).tags or [])
        return []

    def manifest(self, repository: str, name: str) -> tuple[str, oci.Manifest]:
        """Return the digest and the content of the manifest with this tag or digest."""
        answer, body = self._call("GET", f"/v2/{repository}/manifests/{name}")
        return answer.getheader("Docker-Content-Digest", ""), msgspec.json.decode(body, type=oci.Manifest)

    def platform(self, repository: str, config: oci.Descriptor) -> oci.Platform:
        """Return the platform that an image's configuration names."""
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            return self._get(f"/v2/{repository}/blobs/{config.digest}", oci.Platform)
        return oci.Platform()

    def _get(self, target: str, kind: type[T]) -> T:
        return msgspec.json.decode(self._call("GET", target)[1], type=kind)

    def _call(
        self, method: str, target: str, body: Iterator[bytes] | None = None, size: int = 0, kind: str = "text/plain"
    ) -> tuple[http.client.HTTPResponse, bytes]:
        address, context = self._token.address, tls.client_context(self._token.authority)
        headers = {"Authorization": f"Bearer {self._token.token}", "Accept": ", ".join(oci.MANIFESTS)}
        connection = http.client.HTTPSConnection(address.host, address.port, timeout=_CONNECT_TIMEOUT, context=context)
        failure: type[Exception] = Unavailable
        try:
            with contextlib.closing(connection):
                connection.connect()
                connection.sock.settimeout(_TIMEOUT)
                failure = OutcomeUnknown if method == "PUT" and "/manifests/" in target else Unavailable
                connection.request(method, target, body, headers | {"Content-Type": kind, "Content-Length": str(size)})
                answer = connection.getresponse()
                content = answer.read(oci.MAX_DOCUMENT)
        except (OSError, http.client.HTTPException) as error:
            raise failure(f"cannot reach the registry at {address}: {tls.why_unreachable(error)}") from None
        if answer.status >= 300:
            detail = " ".join(content[:400].decode(errors="replace").split())
            raise (NotFound if answer.status == 404 else Conflict)(f"the registry answers {answer.status}: {detail}")
        return answer, content


def _pieces(content: IO[bytes], on_sent: Callable[[int], object]) -> Iterator[bytes]:
    content.seek(0)
    while data := content.read(2**20):
        yield data
        on_sent(len(data))

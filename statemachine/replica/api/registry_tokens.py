"""What a gateway signs for the cluster's registry: its certificate, and passes for those who may use it."""

import base64
import secrets

import msgspec

from statemachine.kernel.errors import Denied, Invalid, NotFound
from statemachine.kernel.views import View
from statemachine.model.cluster import nodes
from statemachine.model.containers import image_names, registries
from statemachine.model.jobs.secrets import authorizing_spec
from statemachine.protocol.requests.cluster import CertifyRegistry, OpenRegistry, RegistryToken
from transports import certificates
from transports.certificates import Authority

_PASS_LIFETIME, _CLOCK_SKEW = 3600, 86400


def issue_token(view: View, request: OpenRegistry, now: float) -> RegistryToken:
    """A JSON Web Token, with the claims that the registry's token authentication reads."""
    if not all(map(image_names.is_repository, request.repositories)):
        raise Invalid("that is not the name of a repository")
    address, signer = registries.address(view), _authority(view)
    actions = ["pull", "push"] if request.push else ["pull"]
    access = [{"type": "repository", "name": name, "actions": actions} for name in request.repositories]
    header = {"typ": "JWT", "alg": "ES256", "x5c": ["".join(signer.certificate.decode().splitlines()[1:-1])]}
    claims = {
        **dict.fromkeys(("iss", "aud", "sub"), image_names.CLUSTER_HOST),
        "iat": int(now),
        "nbf": int(now) - _CLOCK_SKEW,
        "exp": int(now) + _PASS_LIFETIME,
        "jti": secrets.token_hex(8),
        "access": access or [{"type": "registry", "name": "catalog", "actions": ["*"]}],
    }
    signed = b".".join(_base64(msgspec.json.encode(part)) for part in (header, claims))
    token = signed + b"." + _base64(certificates.sign_raw(signer.key, signed))
    return RegistryToken(address, signer.certificate, token.decode())


def certify(view: View, node_id: str, request: CertifyRegistry) -> tuple[bytes, bytes]:
    address, signer = nodes.require(view, node_id).address, _authority(view)
    if not authorizing_spec(view, node_id, request.task).is_registry or address is None:
        raise Denied("only the node of the registry's task is given its certificate")
    hosts = address.host.partition("%")[0], image_names.CLUSTER_HOST
    try:
        return signer.issue(
            request.public_key, image_names.CLUSTER_HOST, "registry", hosts, lasting=True
        ), signer.certificate
    except ValueError as error:
        raise Invalid(f"cannot certify that key: {error}") from None


def _authority(view: View) -> Authority:
    if (stored := view.get(registries.authority, "")) is None:
        raise NotFound("the registry is not enabled")
    return Authority(stored.certificate, stored.key)


def _base64(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data).rstrip(b"=")

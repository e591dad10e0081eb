"""Proves to a peer that this node has the cluster's secret, without sending the secret.

Each proof is an HMAC of both nonces and of the listener's TLS key as the prover sees it. A man in the middle must
present a different key, and so can relay neither proof. The dialler proves first, so that a listener reveals nothing to
a peer that lacks the secret.
"""

import hashlib
import hmac
import secrets
from collections.abc import Callable
from typing import Self

import msgspec

from statemachine.kernel.errors import Denied, Invalid
from statemachine.node.directory import Document
from statemachine.protocol.requests import cluster as requests
from statemachine.protocol.requests.admission import Challenge, PeerStatus, Prove
from transports.address import Address
from transports.channel import Channel

MIN_SECRET = 32
_MIN_VARIETY = 8
_NONCE_BYTES = 16


class StaticCluster(Document, frozen=True):
    """The peers that are to form one cluster, and the key that they share."""

    peers: tuple[Address, ...]
    key: bytes

    def __repr__(self) -> str:
        return f"StaticCluster(peers={self.peers!r})"

    @classmethod
    def of(cls, peers: list[Address], secret: str) -> Self:
        """Check the peers and the secret that an operator gave, and derive the shared key from the secret."""
        secret = secret.strip()  # A secret that was read from a file may end in a line break.
        if len(secret) < MIN_SECRET or len(set(secret)) < _MIN_VARIETY:
            raise Invalid(
                f"the cluster's secret must be random, with at least {MIN_SECRET} characters.\n"
                "Make one with `python3 -c 'import secrets; print(secrets.token_hex())'`."
            )
        if not peers or len(set(peers)) < len(peers):
            raise Invalid("the peers must be every manager's address, each given once, this node's included")
        key = hmac.digest(secret.encode(errors="surrogateescape"), b"raftctl peers 1", hashlib.sha256)
        return cls(tuple(sorted(peers, key=str)), key)

    @property
    def secret_hash(self) -> str:
        """The hash by which the replicated state knows the secret."""
        return hashlib.sha256(self.key).hexdigest()

    def proof(self, side: bytes, binding: str, nonces: bytes) -> bytes:
        return hmac.digest(self.key, msgspec.msgpack.encode((side, binding, nonces)), hashlib.sha256)


async def prove(channel: Channel, static_cluster: StaticCluster) -> PeerStatus:
    """Prove the secret as the dialler, check the listener's proof, and return the listener's status."""
    mine = secrets.token_bytes(_NONCE_BYTES)
    nonces, binding = mine + await requests.ask(channel, Challenge(mine)), channel.link.key
    status = await requests.ask(channel, Prove(static_cluster.proof(b"dialler", binding, nonces)))
    if not hmac.compare_digest(status.proof, static_cluster.proof(b"listener", binding, nonces)):
        raise Denied("it does not have the same secret")
    return status


class SecretVerifier:
    """The listener's side of the proof, for one link.

    `node_status` returns the `empty_as` and `is_member` fields of this node's `PeerStatus`.
    """

    def __init__(
        self, static_cluster: StaticCluster | None, binding: str, node_status: Callable[[], tuple[str | None, bool]]
    ) -> None:
        self._static_cluster, self._binding, self._node_status = static_cluster, binding, node_status
        self._nonces: bytes | None = None
        self.passed = False

    def answer(self, request: Challenge | Prove) -> bytes | PeerStatus:
        static_cluster = self._static_cluster
        if static_cluster is None:
            raise Denied("it was not started with peers and a secret, so it admits only nodes with a join code")
        if isinstance(request, Challenge):
            mine = secrets.token_bytes(_NONCE_BYTES)
            self._nonces = request.nonce + mine
            return mine
        nonces, self._nonces = self._nonces, None
        if nonces is None or not hmac.compare_digest(
            request.proof, static_cluster.proof(b"dialler", self._binding, nonces)
        ):
            raise Denied("it does not have the same secret, or a proxy between the two nodes terminates TLS")
        self.passed = True
        proof = static_cluster.proof(b"listener", self._binding, nonces)
        return PeerStatus(proof, [str(peer) for peer in static_cluster.peers], *self._node_status())

"""The text form of a join code: the CA's fingerprint, a secret, and a checksum that catches a bad paste."""

import base64
import binascii
import hashlib
import re
import zlib
from typing import NamedTuple, Self

from statemachine.kernel.errors import Invalid

FINGERPRINT_BYTES = 20
SECRET_BYTES = 16
_PREFIX = "rc1-"
_LENGTH = len(_PREFIX) + 64


class JoinCode(NamedTuple):
    """A join code. The fingerprint lets a node trust the cluster, and the secret lets the cluster trust the node."""

    fingerprint: bytes
    secret: bytes

    def __repr__(self) -> str:
        return "JoinCode(...)"

    def text(self) -> str:
        body = self.fingerprint[:FINGERPRINT_BYTES] + self.secret
        return _PREFIX + base64.b32encode(body + zlib.crc32(body).to_bytes(4)).decode().lower()

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a join code, ignoring spaces, line breaks, quotes and letter case. Raises `Invalid` for a bad one."""
        text = re.sub(r"[\s\"'`\u2018\u2019\u201c\u201d\ufeff]", "", text).lower()
        if not text.startswith(_PREFIX):
            if re.match(r"rc[1-9][0-9]*-", text):
                raise Invalid(
                    "that join code was made by a later release.\nUpgrade raftctl on this machine.",
                    code="join_code_too_new",
                )
            raise Invalid(
                f"that is not a join code: one starts with {_PREFIX}.\nRun `raftctl invite` on a manager.",
                code="not_a_join_code",
            )
        if len(text) < _LENGTH:
            raise Invalid(
                f"the join code is incomplete: it has {len(text)} of {_LENGTH} characters. Copy all of it.",
                code="join_code_incomplete",
            )
        try:
            data = base64.b32decode(text.removeprefix(_PREFIX), casefold=True)
        except (binascii.Error, ValueError):
            data = b""
        body, checksum = data[:-4], data[-4:]
        if len(text) != _LENGTH or zlib.crc32(body).to_bytes(4) != checksum:
            raise Invalid("the join code is mistyped: it fails its checksum. Copy it again.", code="join_code_mistyped")
        return cls(body[:FINGERPRINT_BYTES], body[FINGERPRINT_BYTES:])


def secret_hash(secret: bytes) -> str:
    """Return the hash under which the cluster stores a join code's secret."""
    return hashlib.sha256(secret).hexdigest()

"""The credentials file that `raftctl user add` writes, with which a remote client connects."""

import json
from pathlib import Path

import msgspec

from statemachine.kernel.errors import Invalid

FORMAT = 1
_MAX_BYTES = 2**20
_LONGEST_SHOWN_PATH = 255
"""The longest path that an error shows. A longer one is probably the credentials' content, passed by mistake."""


class Credentials(msgspec.Struct, frozen=True):
    """A user's certificate and private key, and the cluster's CA and addresses. Its `repr` leaves out the key."""

    format: int
    user: str
    managers: list[str]
    """The addresses to dial first. The client learns of other managers in the handshake."""
    authority: str
    certificate: str
    key: str

    def __repr__(self) -> str:
        return f"Credentials(user={self.user!r})"


def read(path: Path) -> Credentials:
    """Read a credentials file. Raises `Invalid`, without repeating any secret, if that fails."""
    try:
        with path.open("rb") as file:
            document = json.loads(file.read(_MAX_BYTES))  # `json` detects UTF-8, UTF-16 and UTF-32.
        if isinstance(document, dict) and isinstance(found := document.get("format"), int) and found != FORMAT:
            raise Invalid(f"{path} has format {found}, and this release reads {FORMAT}. Upgrade raftctl.")
        return msgspec.convert(document, Credentials)
    except OSError as error:
        if "{" in str(path) or len(str(path)) > _LONGEST_SHOWN_PATH:
            raise Invalid(
                f"cannot read the credentials file: {error.strerror}.\nGive the path of the file, and not its content."
            ) from None
        raise Invalid(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        cause = "it is not text" if isinstance(error, UnicodeError) else error
        raise Invalid(f"{path} does not hold credentials from `raftctl user add`: {cause}") from None

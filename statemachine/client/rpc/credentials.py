"""The file that lets a remote client in."""

import json
from pathlib import Path

import msgspec

from statemachine.kernel.errors import Invalid

FORMAT = 1
_MAX_BYTES = 2**20
_LONGEST_SHOWN_PATH = 255
"""A longer one is more likely to be the credentials themselves, in some encoding."""


class Credentials(msgspec.Struct, frozen=True):
    format: int
    user: str
    managers: list[str]
    """Where to dial first. The cluster tells a client of its other managers."""
    authority: str
    certificate: str
    key: str

    def __repr__(self) -> str:
        return f"Credentials(user={self.user!r})"


def read(path: Path) -> Credentials:
    try:
        with path.open("rb") as file:
            document = json.loads(file.read(_MAX_BYTES))  # It takes UTF-8, -16 and -32, with or without a mark.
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

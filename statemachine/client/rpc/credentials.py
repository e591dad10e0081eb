"""The credentials that `raftctl user add` writes, with which a remote client connects: a file, or its content."""

import errno
import json
import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from statemachine.kernel.errors import Invalid
from statemachine.model.cluster import record
from statemachine.model.cluster.trust import Trust
from statemachine.runtime import files

FORMAT = 1
VARIABLE = "RAFTCTL_CREDENTIALS"
_MAX_BYTES = 2**20
_LONGEST_SHOWN_PATH = 255
"""The longest path that an error shows. A longer one is probably the credentials' content, passed by mistake."""


class Credentials(msgspec.Struct, frozen=True, omit_defaults=True):
    """A user's certificate and private key, and the cluster's CA and addresses. Its `repr` leaves out the key."""

    format: int
    user: str
    managers: list[str]
    """The addresses to dial first. The client learns of other managers in the handshake."""
    authority: str
    """The certificates of the CAs to trust. There are two only during a rotation."""
    certificate: str
    key: str
    trust: Trust | None = None
    """The trust document from which the file follows a rotation. Release 0.1 neither writes nor reads it."""

    @property
    def trusted(self) -> Trust:
        """The file's trust document, or else a stand-in that lists no manager, and so can follow nothing."""
        return self.trust or Trust(record.derive_id(self.authority), self.authority)

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"

    def __repr__(self) -> str:
        return f"Credentials(user={self.user!r})"


Given = str | os.PathLike[str] | Mapping[str, object] | None
"""What a caller may pass as credentials: a path, the parsed JSON, or None for those in the environment."""


@dataclass(frozen=True)
class Source:
    """Credentials and where they came from."""

    found: Credentials
    name: str
    """What errors call them, which is never their content."""
    path: Path | None = None


def is_content(text: str) -> bool:
    """Return whether the value of the variable is the credentials' JSON, and not a path."""
    return text.lstrip("\ufeff \t\r\n").startswith("{")


def load(given: Given) -> Source:
    """Read the credentials that were given, or else those that the variable holds or names."""
    if isinstance(given, Mapping):
        name = "the mapping given as credentials"
        return Source(_parse(dict(given), name), name)
    if not given:
        given = os.environ[VARIABLE]
        if is_content(given):
            return Source(_parse(os.fsencode(given), VARIABLE), VARIABLE)
    path = Path(given)
    return Source(read(path), str(path), path.absolute())


def read(path: Path) -> Credentials:
    """Read a credentials file. Raises `Invalid`, without repeating any secret, if that fails."""
    try:
        with path.open("rb") as file:
            return _parse(file.read(_MAX_BYTES), str(path))
    except OSError as error:
        if "{" in str(path) or len(str(path)) > _LONGEST_SHOWN_PATH:
            raise Invalid(
                f"cannot read the credentials file: {error.strerror}.\n"
                f"Give the path of the file, and not its content. The JSON itself can go in {VARIABLE}."
            ) from None
        raise Invalid(f"cannot read {path}: {error.strerror}") from None


def _parse(content: bytes | dict[str, object], name: str) -> Credentials:
    try:
        document = json.loads(content) if isinstance(content, bytes) else content  # `json` detects UTF-16 and UTF-32.
        if isinstance(document, dict) and isinstance(found := document.get("format"), int) and found != FORMAT:
            raise Invalid(f"{name} has format {found}, and this release reads {FORMAT}. Upgrade raftctl.")
        return msgspec.convert(document, Credentials)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        cause = "it is not text" if isinstance(error, UnicodeError) else error
        raise Invalid(f"{name} does not hold credentials from `raftctl user add`: {cause}") from None


def update(path: Path, renewed: Credentials) -> None:
    """Atomically give a credentials file a new certificate and CA, keeping its owner and mode. Raises `OSError`.

    Many processes may share the file, so they take turns. A file that has another key or a later CA is left alone. The
    file's addresses stay first, because a user may have edited them.
    """
    path = path.resolve()
    with files.locked_directory(path.parent):
        before = path.stat()
        try:
            found = read(path) if stat.S_ISREG(before.st_mode) else None
        except Invalid:
            found = None
        if found is None or found.key != renewed.key:
            raise OSError(errno.EINVAL, "it is not a regular file that holds these credentials")
        if found.trusted.serial > renewed.trusted.serial:
            return
        with files.replacing(path) as file:
            files.copy_access(before, file)
            file.write(replace(renewed, managers=list(dict.fromkeys(found.managers + renewed.managers))).encode())

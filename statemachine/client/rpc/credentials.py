"""The credentials file that `raftctl user add` writes, with which a remote client connects."""

import errno
import fcntl
import json
import os
import stat
from pathlib import Path

import msgspec
from msgspec.structs import replace

from statemachine.kernel.errors import Invalid
from statemachine.model.cluster import record
from statemachine.model.cluster.trust import Trust
from statemachine.runtime import files

FORMAT = 1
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


def update(path: Path, renewed: Credentials) -> None:
    """Atomically give a credentials file a new certificate and CA, keeping its owner and mode. Raises `OSError`.

    Many processes may share the file, so they take turns. A file that has another key or a later CA is left alone. The
    file's addresses stay first, because a user may have edited them.
    """
    path = path.resolve()
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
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
            os.fchown(file.fileno(), before.st_uid, before.st_gid)
            os.fchmod(file.fileno(), stat.S_IMODE(before.st_mode))
            file.write(replace(renewed, managers=list(dict.fromkeys(found.managers + renewed.managers))).encode())
    finally:
        os.close(folder)

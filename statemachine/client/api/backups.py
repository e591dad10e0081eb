"""`cluster.save_snapshot`: writes the backup that a manager produces to a file."""

import os
from pathlib import Path
from typing import BinaryIO

from statemachine.client.rpc.client import Caller
from statemachine.kernel.errors import Conflict, Invalid, OutcomeUnknown, Unavailable
from statemachine.protocol.encryption import Cipher, FileEncryptor, Key
from statemachine.protocol.requests import store as requests
from statemachine.protocol.rpc import ask
from statemachine.protocol.types import SNAPSHOT_MAGIC
from statemachine.runtime import files
from statemachine.runtime.concurrency import off_loop
from transports import timeouts
from transports.channel import Channel

_FETCH_TIMEOUT = 60.0
"""The seconds that are added to the request timeout, in which the manager may fetch a block from another."""
_SYNC_BYTES = 8 * 2**20


async def save(
    caller: Caller, path: str | os.PathLike[str], passphrase: str | bytes | None, *, with_files: bool
) -> tuple[int, list[str]]:
    """Write a backup. Return its size, and the names of the jobs whose stored files are not all in it.

    One that should have those files does not replace an earlier backup, which may hold their last copy.
    """
    if not isinstance(path, str | os.PathLike):
        raise Invalid("a backup's file is given as a path")
    encryptor = None
    if passphrase is not None:
        encryptor = FileEncryptor(await off_loop(Cipher.create, Key.from_passphrase(passphrase)))
    try:
        has_earlier = _holds_backup(Path(path))
        with (
            files.replacing(Path(path)) as file,
            await caller.cursor(requests.Backup(encryptor is not None, with_files)) as (channel, cursor),
        ):
            while True:
                async with timeouts.Limit(caller.timeout + _FETCH_TIMEOUT * with_files):
                    if (data := await ask(channel, requests.NextBytes(cursor))) == b"":
                        missing = await _jobs_missing_files(channel, cursor)
                        break
                if data:
                    await off_loop(_write, file, encryptor, data)
            if missing and with_files and has_earlier:
                raise Conflict(
                    f"nothing was saved, because {path} may hold the last copy of some files. "
                    f"Keep it, and save to another path.\n{describe_missing(missing)}",
                    code="backup_incomplete",
                )
            file.write(encryptor.finish() if encryptor else b"")
            return file.tell(), missing
    except (OutcomeUnknown, TimeoutError):
        raise Unavailable("the node was lost during the backup, so nothing was written") from None
    except OSError as error:
        raise Invalid(f"cannot write {path}: {error.strerror}") from None


def describe_missing(jobs: list[str]) -> str:
    return (
        f"The new backup lacks stored files of these jobs, which no manager that answered has: {', '.join(jobs)}. "
        "Start any manager that is down, or submit those jobs again or remove them, and then save another backup."
    )


async def _jobs_missing_files(channel: Channel, cursor: int) -> list[str]:
    try:
        return await ask(channel, requests.ListJobsMissingFiles(cursor))
    except Invalid:  # The manager runs release 0.1, which has no file store.
        return []


def _write(file: BinaryIO, encryptor: FileEncryptor | None, data: bytes) -> None:
    """Add to the file, and sync it now and then. One large sync would hold up those of a log on the same disk."""
    syncs = file.tell() // _SYNC_BYTES
    file.write(encryptor.update(data) if encryptor else data)
    if file.tell() // _SYNC_BYTES > syncs:
        file.flush()
        os.fsync(file.fileno())


def _holds_backup(path: Path) -> bool:
    """Return whether `path` is a backup, rather than absent or empty.

    Anything else raises `Conflict`, so that a typo cannot overwrite another file.
    """
    if not path.exists():
        return False
    if path.is_file():
        with path.open("rb") as file:
            if (start := file.read(len(SNAPSHOT_MAGIC))) in (b"", SNAPSHOT_MAGIC):
                return bool(start)
    raise Conflict(f"{path} exists and is not a backup, so it was left alone")

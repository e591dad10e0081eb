"""Configures the daemon's log: its destination, line format, rotation and compression."""

import asyncio
import contextlib
import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import loguru
import zstandard

from statemachine.runtime.logs import enable_logging, logger, remove_secrets
from statemachine.runtime.reserve import reserve

if TYPE_CHECKING:
    from loguru import Record

_ROTATE_AT = 8 * 2**20


def configure(file: Path | None) -> None:
    """Send the log to `file`, or to stderr if it is None. Tracebacks omit variables, which could hold secrets."""
    with contextlib.suppress(OSError):  # Closing the previous log fails if its last lines do not fit on the disk.
        loguru.logger.remove()
    enable_logging()
    loguru.logger.configure(patcher=remove_secrets)
    options: dict[str, Any] = {"format": _format, "level": "INFO"}
    if file is None:
        loguru.logger.add(sys.stderr, colorize=False, **options)
    else:
        template = str(file).replace("{", "{{").replace("}", "}}")  # loguru formats the path.
        loguru.logger.add(
            template, rotation=_ROTATE_AT, retention=4, compression=_compress, opener=_open_with_reserve, **options
        )
    asyncio.get_running_loop().set_exception_handler(_log_unhandled_error)


def _format(record: "Record") -> str:
    """Return loguru's template for a record. Its fields are appended to the first line, before any traceback."""
    fields = "".join(f" {name}={value!r}" for name, value in record["extra"].items() if value is not None)
    first_line, *traceback = record["message"].partition("\n")
    record["extra"]["text"] = "".join([first_line, fields, *traceback])
    return "{time:YYYY-MM-DDTHH:mm:ss.SSSZ} {level} {extra[text]}\n"


def _open_with_reserve(path: str, flags: int) -> int:
    """Open the log file and preallocate space for it, so that logging still works when the disk is full.

    At most one hundredth of the file system is reserved.
    """
    descriptor = os.open(path, flags, 0o666)
    size = os.fstat(descriptor).st_size
    reserve(descriptor, size, min(_ROTATE_AT - size, shutil.disk_usage(path).total // 100))
    return descriptor


def _compress(path: str) -> None:
    """Compress a rotated log file with zstd. If that fails, as on a full disk, the file stays uncompressed."""
    compressed = Path(f"{path}.zst")
    try:
        compressed.write_bytes(zstandard.compress(Path(path).read_bytes(), 1))
        os.unlink(path)
    except OSError:
        compressed.unlink(missing_ok=True)


def _log_unhandled_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    logger.opt(exception=context.get("exception")).error("{}", context["message"])

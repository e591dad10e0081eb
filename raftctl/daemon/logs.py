"""Where the daemon's log goes, and how a line reads."""

import asyncio
import contextlib
import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import zstandard

from statemachine.runtime.logs import enable_logging, logger, remove_secrets
from statemachine.runtime.reserve import reserve

if TYPE_CHECKING:
    from loguru import Record

_ROTATE_AT = 8 * 2**20


def configure(file: Path | None) -> None:
    """Log to `file`, or else to stderr. Tracebacks show no variables, which could hold secrets."""
    with contextlib.suppress(OSError):  # Closing a file fails if a full disk has not taken its last lines.
        logger.remove()
    enable_logging()
    logger.configure(patcher=remove_secrets)
    options: dict[str, Any] = {"format": _format, "level": "INFO"}
    if file is None:
        logger.add(sys.stderr, colorize=False, **options)
    else:
        template = str(file).replace("{", "{{").replace("}", "}}")  # loguru formats the path.
        logger.add(
            template, rotation=_ROTATE_AT, retention=4, compression=_compress, opener=_open_with_reserve, **options
        )
    asyncio.get_running_loop().set_exception_handler(_log_stray_error)


def _format(record: "Record") -> str:
    """The fields go on the message's first line, before any traceback."""
    fields = "".join(f" {name}={value!r}" for name, value in record["extra"].items() if value is not None)
    first_line, *traceback = record["message"].partition("\n")
    record["extra"]["text"] = "".join([first_line, fields, *traceback])
    return "{time:YYYY-MM-DDTHH:mm:ss.SSSZ} {level} {extra[text]}\n"


def _open_with_reserve(path: str, flags: int) -> int:
    """Reserve space, so that the log can say what happens on a full disk: at most a hundredth of the file system."""
    descriptor = os.open(path, flags, 0o666)
    size = os.fstat(descriptor).st_size
    reserve(descriptor, size, min(_ROTATE_AT - size, shutil.disk_usage(path).total // 100))
    return descriptor


def _compress(path: str) -> None:
    """On a full disk, the old log is kept as it is."""
    compressed = Path(f"{path}.zst")
    try:
        compressed.write_bytes(zstandard.compress(Path(path).read_bytes(), 1))
        os.unlink(path)
    except OSError:
        compressed.unlink(missing_ok=True)


def _log_stray_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    logger.opt(exception=context.get("exception")).error("{}", context["message"])

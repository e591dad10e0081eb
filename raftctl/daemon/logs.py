"""Where the daemon's log goes, and how a line reads."""

import asyncio
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import zstandard

from statemachine.logs import enable_logging, logger

if TYPE_CHECKING:
    from loguru import Record


def configure(file: Path | None) -> None:
    """Log to `file`, or else to stderr. Tracebacks show no variables, which could hold secrets."""
    logger.remove()
    enable_logging()
    options: dict[str, Any] = {"format": _format, "level": "INFO", "diagnose": False, "backtrace": False}
    if file is None:
        logger.add(sys.stderr, colorize=False, **options)
    else:
        template = str(file).replace("{", "{{").replace("}", "}}")  # loguru formats the path.
        logger.add(template, rotation="8 MiB", retention=4, compression=_compress, **options)
    asyncio.get_running_loop().set_exception_handler(_log_stray_error)


def _format(record: "Record") -> str:
    fields = record["extra"]
    fields["fields"] = "".join(f" {name}={value!r}" for name, value in fields.items() if value is not None)
    return "{time:YYYY-MM-DDTHH:mm:ss.SSSZ} {level} {message}{extra[fields]}\n{exception}"


def _compress(path: str) -> None:
    Path(f"{path}.zst").write_bytes(zstandard.compress(Path(path).read_bytes(), 1))
    os.unlink(path)


def _log_stray_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    logger.opt(exception=context.get("exception")).error("{}", context["message"])

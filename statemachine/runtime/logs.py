"""The library's logger. It is silent until the program calls `statemachine.enable_logging()`."""

import traceback
from typing import TYPE_CHECKING

import loguru

from statemachine.kernel.redaction import redact

if TYPE_CHECKING:
    from loguru import Record

__all__ = ["enable_logging", "logger", "remove_secrets"]


def remove_secrets(record: "Record") -> None:
    """Redact keys, tokens and join codes from a log record.

    The record's traceback is turned into plain text, because loguru would otherwise print the variables in it.
    """
    if exception := record["exception"]:
        record["message"] += "\n" + "".join(traceback.format_exception(*exception)).rstrip()
        record["exception"] = None
    record["message"] = redact(record["message"])
    record["extra"].update({name: redact(value) for name, value in record["extra"].items() if isinstance(value, str)})


loguru.logger.disable("statemachine")
logger = loguru.logger.patch(remove_secrets)


def enable_logging() -> None:
    """Log elections, lost peers and hooks that crash, through loguru."""
    logger.enable("statemachine")

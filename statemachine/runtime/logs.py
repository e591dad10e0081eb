"""The library's logger.

By default its warnings and errors go to the standard `logging` module, and nothing else is logged. Once the program has
called `statemachine.enable_logging()`, the whole log goes to loguru instead.
"""

import logging
import sys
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
_loguru = loguru.logger.patch(remove_secrets)
_is_loguru_enabled = False


class Logger:
    """Logs a message with fields. Any other arguments fill the braces in the message."""

    def __init__(self, exception: BaseException | None = None) -> None:
        self._exception = exception

    def opt(self, *, exception: BaseException | None) -> "Logger":
        """Return a logger that adds this exception's traceback to its messages."""
        return Logger(exception)

    def info(self, message: str, /, *args: object, **fields: object) -> None:
        self._emit("INFO", message, args, fields)

    def warning(self, message: str, /, *args: object, **fields: object) -> None:
        self._emit("WARNING", message, args, fields)

    def error(self, message: str, /, *args: object, **fields: object) -> None:
        self._emit("ERROR", message, args, fields)

    def exception(self, message: str, /, *args: object, **fields: object) -> None:
        """Log an error with the traceback of the exception that is being handled."""
        Logger(sys.exception())._emit("ERROR", message, args, fields)

    def log(self, level: str, message: str, /, *args: object, **fields: object) -> None:
        self._emit(level, message, args, fields)

    def _emit(self, level: str, message: str, args: tuple[object, ...], fields: dict[str, object]) -> None:
        _loguru.opt(depth=2, exception=self._exception).log(level, message, *args, **fields)
        if _is_loguru_enabled or (number := logging.getLevelNamesMapping()[level]) < logging.WARNING:
            return
        text = message.format(*args) if args else message
        text += "".join(f" {name}={value!r}" for name, value in fields.items() if value is not None)
        if self._exception:  # As `exc_info`, it would escape redaction, and some handlers would record its variables.
            text += "\n" + "".join(traceback.format_exception(self._exception)).rstrip()
        logging.getLogger("statemachine").log(number, redact(text), stacklevel=3)


logger = Logger()


def enable_logging() -> None:
    """Send the whole log, with elections and lost peers, to loguru, and no more of it to the `logging` module."""
    global _is_loguru_enabled
    _is_loguru_enabled = True
    loguru.logger.enable("statemachine")

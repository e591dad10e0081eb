"""The library's logger. It is silent until the program calls `statemachine.enable_logging()`."""

from loguru import logger

logger.disable("statemachine")

__all__ = ["enable_logging", "logger"]


def enable_logging() -> None:
    """Log elections, lost peers and hooks that crash, through loguru."""
    logger.enable("statemachine")

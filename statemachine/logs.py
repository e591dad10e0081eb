"""The library's logger. It is silent until the program calls `logger.enable("statemachine")`."""

from loguru import logger

logger.disable("statemachine")

__all__ = ["logger"]

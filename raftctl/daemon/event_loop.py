"""The daemon's event loop, its threads, and how its process collects garbage."""

import asyncio
import gc
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvloop

_YOUNG_OBJECTS = 20_000
"""A batch of requests keeps thousands of objects alive for a moment. Collecting them each 700 finds no garbage."""
_THREADS = 16
"""Python's default is five on one core, and work on volumes alone may hold that many."""


def run(daemon: Coroutine[Any, Any, None]) -> None:
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, *gc.get_threshold()[1:])
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.get_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        runner.run(daemon)

"""Releases what a program still holds when its interpreter exits.

Python first joins the non-daemon threads, then runs the `atexit` handlers, and then freezes the daemon threads, which
include the library's event loops. The release comes just before that last step, so threads and handlers can use their
clients and locks to the end. A later call, such as one from `__del__`, is refused, because no loop could answer it.
"""

import atexit
import concurrent.futures
import contextlib
import os
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from statemachine.runtime import green

Step = Callable[[], concurrent.futures.Future[None]]


@dataclass(eq=False)
class Stage:
    """A stage of the release, for which the exit waits at most `timeout` seconds."""

    timeout: float


HOOKS = Stage(2.5)
"""Tear down the hooks of elections, and close the sessions of blocking clients."""
SESSIONS = Stage(1.0)
"""Close the sessions that are left: those of async clients, and those behind a hook that does not return."""
REPLICAS = Stage(5.0)
"""Stop the replicas, which the earlier stages may have needed."""
LOOPS = Stage(0.5)
"""Stop the event loops, which cancels watches and whatever else is still entered."""

takes_part = ContextVar("takes_part", default=False)
"""Whether this thread or greenlet is one of the library's own, which the release may have to wait for."""
_steps: dict[object, tuple[int, dict[Stage, Step]]] = {}
_has_begun = False


def register(owner: object, steps: dict[Stage, Step]) -> None:
    """Have the exit of this process, but not of a forked child, start these steps and wait for them."""
    _steps[owner] = os.getpid(), steps


def unregister(owner: object) -> None:
    _steps.pop(owner, None)


def freeze_if_exiting() -> None:
    """Block a program's daemon thread for good once the release has begun, as Python is about to do anyway.

    Otherwise it would go on without its locks, or print the errors of a client that was closed under it.
    """
    if _has_begun and not takes_part.get():
        green.Event().wait()


def _release() -> None:
    global _has_begun
    takes_part.set(True)
    _has_begun = True
    for stage in (HOOKS, SESSIONS, REPLICAS, LOOPS):
        deadline, started = time.monotonic() + stage.timeout, []
        for process, steps in list(_steps.values()):
            if process == os.getpid() and stage in steps:
                with contextlib.suppress(Exception):  # Its client has just been closed.
                    started.append(steps[stage]())
        for future in started:
            with contextlib.suppress(Exception):  # A session that could not be closed expires.
                future.result(max(0, deadline - time.monotonic()))


class _LastHandler:
    """An `atexit` handler that acts after all others: `atexit` drops its handlers only when it has called them all."""

    _was_called = False

    def __call__(self) -> None:
        self._was_called = True

    def __del__(self) -> None:
        if self._was_called:
            _release()


atexit.register(_LastHandler())

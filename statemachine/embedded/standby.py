"""Lets several workers of one service open the same replica. One holds it, and the others stand by as its clients.

The worker that has the data directory's lock writes a `Holder` into the lock's file. Another worker stands by only if
that describes the same service. Anything else that is using the directory, such as a daemon, is a conflict.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable

import msgspec

from statemachine.kernel.errors import Conflict
from statemachine.node.directory import DataDirectory
from statemachine.node.startup import StartupPlan
from statemachine.runtime.concurrency import off_loop

_POLL = 0.05
_DESCRIPTION_POLLS = 20
"""How many times a worker looks for the description, which a new holder writes just after it has taken the lock."""


class Holder(msgspec.Struct, frozen=True):
    """The process that holds an embedded replica. It means something only while that process has the lock."""

    process: int
    service: tuple[str, tuple[str, ...], str]
    """The machine's name, the names of the apps, and the address to listen on."""
    is_open: bool


class Standby:
    """One process's claim to a data directory."""

    def __init__(self, directory: DataDirectory, plan: StartupPlan) -> None:
        self._directory, self._service = directory, (os.uname().nodename, plan.apps, str(plan.listen))

    async def take_lock(self, held: contextlib.ExitStack, on_open_elsewhere: Callable[[], None]) -> None:
        """Wait for the directory's lock, and add it to `held`. Meanwhile, report that another worker has it open."""
        has_stood_by, polls_left = False, _DESCRIPTION_POLLS
        while not await self._try_lock(held):
            holder = self._holder()
            if holder and holder.service == self._service and holder.process != os.getpid():
                polls_left = _DESCRIPTION_POLLS
                if holder.is_open:
                    has_stood_by = True
                    on_open_elsewhere()
            elif not has_stood_by and (polls_left := polls_left - 1) == 0:
                raise Conflict(
                    f"another process is using {self._directory.path}.\nWorkers share a replica only if they open it "
                    "on one machine, with the same app and the same `listen`.",
                    code="directory_in_use",
                )
            await asyncio.sleep(_POLL)
        self.describe(is_open=False)

    def describe(self, *, is_open: bool) -> None:
        """Tell other workers that this process has the lock, and whether its replica is ready for use."""
        self._directory.describe_holder(msgspec.json.encode(Holder(os.getpid(), self._service, is_open)))

    async def _try_lock(self, held: contextlib.ExitStack) -> bool:
        if self._directory.is_in_use():
            return False
        with contextlib.suppress(Conflict):
            await off_loop(held.enter_context, self._directory.locked())
            return True
        return False

    def _holder(self) -> Holder | None:
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(self._directory.holder(), type=Holder)
        return None

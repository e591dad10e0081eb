"""Renews a task's disk leases, and tracks by this machine's clock how long they are certain to be valid.

The time is counted from when a renewal was sent, less a safety margin. The cluster counts the whole TTL from a later
moment, so the holder always gives a lease up before the cluster grants it to another task.
"""

import asyncio
import contextlib
from collections.abc import Callable

from statemachine.client.api.sessions import MARGIN
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel import SECOND
from statemachine.kernel.errors import Rejected, Removed, Unavailable
from statemachine.model.disks import leases
from statemachine.model.disks.leases import LeaseGrant
from statemachine.protocol.requests.runner_commands import runner_command
from statemachine.protocol.rpc import Request
from statemachine.runtime.concurrency import Signal

_RENEWALS_PER_TTL = 8


class LeaseRenewer:
    """Claims and renews the disk leases of one task."""

    def __init__(self, caller: Caller, task: str, clock: Callable[[], float]) -> None:
        self._caller, self._task, self._clock = caller, task, clock
        self.extended = Signal()
        self.valid_until: float | None = None
        self.ttl = 0.0

    async def claim(self) -> LeaseGrant:
        """Claim the task's leases, retrying through any outage. Raise `Rejected` if the task may not start."""
        return await retry(lambda: self._request(runner_command(leases.claim, self._task), self._caller.timeout))

    async def keep(self) -> None:
        """Renew the leases regularly. Return when the task no longer has a lease that can expire."""
        request = runner_command(leases.renew, self._task, before_stop=False)
        with contextlib.suppress(Rejected, Removed):
            while (await retry(lambda: self._request(request, max(1.0, self.ttl / _RENEWALS_PER_TTL)))).ttl:
                await asyncio.sleep(self.ttl / _RENEWALS_PER_TTL)

    async def renew_before_stop(self, timeout: float) -> None:
        """Try once to extend the leases, so that the task can keep running while its daemon restarts."""
        with contextlib.suppress(Rejected, Unavailable):
            await self._request(runner_command(leases.renew, self._task, before_stop=True), timeout)

    async def _request(self, request: Request[LeaseGrant], timeout: float) -> LeaseGrant:
        sent_at = self._clock()
        grant = await self._caller.options(timeout=timeout).request(request)
        if grant.ttl:
            self.ttl = grant.ttl / SECOND
            self.valid_until = max(self.valid_until or sent_at, sent_at + self.ttl * (1 - MARGIN))
            self.extended.fire()
        return grant

"""The holder's side of a lease's term: renewing it, and knowing by this machine's clock how long it is good for."""

import asyncio
import contextlib
from collections.abc import Callable

from statemachine.client.api.sessions import MARGIN
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel.errors import Rejected, Removed, Unavailable
from statemachine.kernel.transaction import SECOND
from statemachine.model.disks.leases import LeaseGrant
from statemachine.protocol.requests.cluster import ClaimLeases, RenewLeases
from statemachine.runtime.concurrency import Signal

_RENEWALS_PER_TTL = 8


class LeaseRenewer:
    """For one task."""

    def __init__(self, caller: Caller, task: str, clock: Callable[[], float]) -> None:
        self._caller, self._task, self._clock = caller, task, clock
        self.extended = Signal()
        self.valid_until: float | None = None
        self.ttl = 0.0

    async def claim(self) -> LeaseGrant:
        """Raises `Rejected` unless the task may start."""
        return await retry(lambda: self._ask(ClaimLeases(self._task), self._caller.timeout))

    async def keep(self) -> None:
        """Returns once there is no term to renew."""
        with contextlib.suppress(Rejected, Removed):
            while (await retry(lambda: self._ask(RenewLeases(self._task), max(1.0, self.ttl / _RENEWALS_PER_TTL)))).ttl:
                await asyncio.sleep(self.ttl / _RENEWALS_PER_TTL)

    async def renew_before_stop(self, timeout: float) -> None:
        """For a daemon that is about to stop."""
        with contextlib.suppress(Rejected, Unavailable):
            await self._ask(RenewLeases(self._task, before_stop=True), timeout)

    async def _ask(self, request: ClaimLeases | RenewLeases, timeout: float) -> LeaseGrant:
        sent_at = self._clock()
        holding = await self._caller.options(timeout=timeout).request(request)
        if holding.ttl:
            self.ttl = holding.ttl / SECOND
            self.valid_until = max(self.valid_until or sent_at, sent_at + self.ttl * (1 - MARGIN))
            self.extended.fire()
        return holding

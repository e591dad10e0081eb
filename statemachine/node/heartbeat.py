"""Keeps a node READY: it registers, renews its session, and registers again if the session has expired."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel.errors import Conflict, Error, Invalid, NotFound, Unavailable
from statemachine.model.cluster.heartbeats import NodeDescription, report_devices
from statemachine.model.cluster.instances import Instance
from statemachine.model.devices import Devices
from statemachine.protocol.requests import cluster as requests
from statemachine.protocol.requests.cluster import NodeAssignment, Request, T
from statemachine.protocol.requests.runner_commands import runner_command
from statemachine.runtime.backoff import Backoff
from statemachine.runtime.concurrency import Signal, race
from statemachine.runtime.logs import logger

SHUTDOWN_TIMEOUT = 2.0
"""Seconds for which a stopping node tries to tell the cluster that it is stopping."""
_RENEWALS_PER_TTL = 4
_LONGEST_INTERVAL = 10.0
_RENEWAL_TIMEOUT_RANGE = 0.5, 2.5
"""The least and the most seconds that a gateway is given to answer a renewal."""
_REGISTRATION_TIMEOUT = 8.0
_FIRST_PAUSE = 0.125
_MAX_PROBE_FAILURES = 3
"""How many times the cluster may fail to dial the node before `await_registration` reports the error."""


class IdentityClaim(NamedTuple):
    """What a node needs to claim its identity, before it first registers, so that no copy of it runs as well."""

    instance: Callable[[], Instance]
    on_accepted: Callable[[int | None], Awaitable[None]]
    """A callback that is given the generation number once the cluster has accepted this start of the node.

    It is called with None first if a manager runs release 0.1.
    """


class Heartbeat:
    """Registers a node, renews its session, and follows the role and gateway that the cluster assigns to it.

    `on_silence` is called when a request gets no answer, with the time at which that request was sent. `devices`
    returns the GPUs and counted resources that the node offers now.
    """

    def __init__(
        self,
        caller: Caller,
        description: NodeDescription,
        on_node_assignment: Callable[[NodeAssignment], Awaitable[None]],
        on_silence: Callable[[float], None] = lambda _: None,
        claim: IdentityClaim | None = None,
        devices: Callable[[], Devices] | None = None,
    ) -> None:
        self._caller = caller
        self.description = description
        """What the node says of itself. If this is changed, the node registers again after its next renewal."""
        self._on_node_assignment, self._on_silence = on_node_assignment, on_silence
        self._claim, self._is_accepted = claim, False
        self._devices = devices
        self._reported: Devices | None = None
        self.are_devices_refused = False
        """Whether the cluster cannot grant devices yet, because a manager runs release 0.1."""
        self._changed = Signal()
        self._failures = 0
        self.is_ready = False
        self.error: str | None = None
        """Why the cluster could not reach this node's address at its last registration."""
        self.node_assignment: NodeAssignment | None = None

    async def run(self) -> None:
        await race(self._stay_registered(), self._follow_assignments())

    async def await_registration(self) -> str | None:
        """Wait until this node is READY and return None, or return why its registration keeps failing."""
        await self._changed.until(lambda: self.is_ready or self._failures >= _MAX_PROBE_FAILURES)
        return self.error

    async def announce_stop(self) -> None:
        """Tell the cluster that this node is stopping. Errors are ignored, so that it can stop without a quorum."""
        with contextlib.suppress(Error):
            await self._caller.options(timeout=SHUTDOWN_TIMEOUT).request(requests.Deregister())

    async def _stay_registered(self) -> None:
        while True:
            with contextlib.suppress(NotFound):  # This node was removed, and its link is about to be told so.
                await self._hold_session()
            await asyncio.sleep(_FIRST_PAUSE)

    async def _claim_identity(self, timeout: float) -> None:
        if (claim := self._claim) is None:
            return
        generation = None
        with contextlib.suppress(Invalid):  # A gateway of release 0.1 does not know the request.
            generation = await self._retry(requests.ClaimIdentity(claim.instance()), timeout)
        if generation is not None or not self._is_accepted:
            await claim.on_accepted(generation)
        self._is_accepted = True
        if generation is not None:
            self._claim = None

    async def _report_devices(self, timeout: float) -> None:
        if self._devices is None or (offered := self._devices()) == self._reported:
            return
        try:
            await self._retry(runner_command(report_devices, offered), timeout)
        except (Invalid, Conflict):
            self.are_devices_refused = True
        else:
            self._reported, self.are_devices_refused = offered, False

    async def _hold_session(self) -> None:
        """Register, and then renew the session until the cluster no longer has it."""
        await self._claim_identity(_REGISTRATION_TIMEOUT)
        self._reported = None  # The state may have been restored from a backup since the last report.
        await self._report_devices(_REGISTRATION_TIMEOUT)  # Before it is READY, or it could be granted former devices.
        answer = await self._retry(requests.Register(registered := self.description), _REGISTRATION_TIMEOUT)
        interval = min(answer.ttl / _RENEWALS_PER_TTL, _LONGEST_INTERVAL)
        if answer.error and answer.error != self.error:
            logger.warning("registered, but not ready", cause=answer.error)
        self.error, self.is_ready = answer.error, answer.error is None
        self._failures = self._failures + 1 if answer.error else 0
        self._changed.fire()
        if answer.error:
            await asyncio.sleep(Backoff(2 * _FIRST_PAUSE, interval).delay_after(self._failures))
            return
        logger.info("registered, and began a session", address=str(registered.address), ttl=answer.ttl)
        while self.is_ready:
            await asyncio.sleep(interval)
            timeout = sorted((*_RENEWAL_TIMEOUT_RANGE, interval))[1]
            self.is_ready = await self._retry(requests.Renew(), timeout)
            await self._claim_identity(timeout)
            await self._report_devices(timeout)
            if self.is_ready and self.description != registered:
                return
        logger.warning("this node must register again: its session has expired, or the cluster's node-ttl has changed")

    async def _retry(self, request: Request[T], timeout: float) -> T:
        while True:
            asked_at = asyncio.get_running_loop().time()
            try:
                return await self._caller.options(timeout=timeout).request(request)
            except Unavailable:
                self._on_silence(asked_at)

    async def _follow_assignments(self) -> None:
        caller = self._caller.options(timeout=3600)
        while True:
            before = self.node_assignment
            self.node_assignment = await retry(partial(caller.request, requests.NextNodeAssignment(before)))
            if before is None or (before.state, before.role) != (self.node_assignment.state, self.node_assignment.role):
                logger.info("this node changed state", state=self.node_assignment.state, role=self.node_assignment.role)
            await self._on_node_assignment(self.node_assignment)

"""Keeps this node READY: it registers, renews its session, and registers again if that has lapsed."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel.errors import Error, Invalid, NotFound, Unavailable
from statemachine.model.cluster.heartbeats import NodeDescription
from statemachine.model.cluster.instances import Instance
from statemachine.protocol.requests import cluster as requests
from statemachine.protocol.requests.cluster import NodeAssignment, Request, T
from statemachine.runtime.backoff import Backoff
from statemachine.runtime.concurrency import Signal, race
from statemachine.runtime.logs import logger

SHUTDOWN_TIMEOUT = 2.0
"""How long a stopping node tries to tell the cluster."""
_RENEWALS_PER_TTL = 4
_LONGEST_INTERVAL = 10.0
_TIMEOUT = 0.5, 2.5
"""The least and the most time that a gateway gets to answer a renewal."""
_REGISTRATION_TIMEOUT = 8.0
_FIRST_PAUSE = 0.125
_DOUBTS = 3
"""After this many failures to reach its address, a node stops hoping that the next try will do."""


class IdentityClaim(NamedTuple):
    """How a node claims its identity, before it first registers."""

    instance: Callable[[], Instance]
    on_accepted: Callable[[int | None], Awaitable[None]]
    """Told the instance's generation. While some manager is of release 0.1, it is first told None."""


class Heartbeat:
    """`on_silence` is told since when the gateway has not answered."""

    def __init__(
        self,
        caller: Caller,
        description: NodeDescription,
        on_node_assignment: Callable[[NodeAssignment], Awaitable[None]],
        on_silence: Callable[[float], None] = lambda _: None,
        claimant: IdentityClaim | None = None,
    ) -> None:
        self._claimant, self._is_accepted = claimant, False
        self._caller, self._offer, self._on_node_assignment, self._on_silence = (
            caller,
            description,
            on_node_assignment,
            on_silence,
        )
        self._changed = Signal()
        self._failures = 0
        self.is_ready = False
        self.error: str | None = None
        """Why the cluster could not reach this node's address."""
        self.node_assignment: NodeAssignment | None = None

    async def run(self) -> None:
        await race(self._stay_registered(), self._follow_postings())

    async def await_registration(self) -> str | None:
        """Wait until this node is READY, or else return why it will not be."""
        await self._changed.until(lambda: self.is_ready or self._failures >= _DOUBTS)
        return self.error

    async def announce_stop(self) -> None:
        """Without a quorum, the node stops all the same."""
        with contextlib.suppress(Error):
            await self._caller.options(timeout=SHUTDOWN_TIMEOUT).request(requests.Deregister())

    async def _stay_registered(self) -> None:
        while True:
            with contextlib.suppress(NotFound):  # It has been removed, and is about to hear of that.
                await self._hold_session()
            await asyncio.sleep(_FIRST_PAUSE)

    async def _claim_identity(self, timeout: float) -> None:
        if (claimant := self._claimant) is None:
            return
        generation = None
        with contextlib.suppress(Invalid):  # A gateway of release 0.1 does not know the request.
            generation = await self._retry(requests.ClaimIdentity(claimant.instance()), timeout)
        if generation is not None or not self._is_accepted:
            await claimant.on_accepted(generation)
        self._is_accepted = True
        if generation is not None:
            self._claimant = None

    async def _hold_session(self) -> None:
        await self._claim_identity(_REGISTRATION_TIMEOUT)
        answer = await self._retry(requests.Register(self._offer), _REGISTRATION_TIMEOUT)
        interval = min(answer.ttl / _RENEWALS_PER_TTL, _LONGEST_INTERVAL)
        if answer.error and answer.error != self.error:
            logger.warning("registered, but not ready", cause=answer.error)
        self.error, self.is_ready = answer.error, answer.error is None
        self._failures = self._failures + 1 if answer.error else 0
        self._changed.fire()
        if answer.error:
            await asyncio.sleep(Backoff(2 * _FIRST_PAUSE, interval).delay_after(self._failures))
            return
        logger.info("registered, and began a session", address=str(self._offer.address), ttl=answer.ttl)
        while self.is_ready:
            await asyncio.sleep(interval)
            timeout = sorted((*_TIMEOUT, interval))[1]
            self.is_ready = await self._retry(requests.Renew(), timeout)
            await self._claim_identity(timeout)
        logger.warning("this node must register again: its session has lapsed, or the cluster's node-ttl has changed")

    async def _retry(self, request: Request[T], timeout: float) -> T:
        while True:
            asked_at = asyncio.get_running_loop().time()
            try:
                return await self._caller.options(timeout=timeout).request(request)
            except Unavailable:
                self._on_silence(asked_at)

    async def _follow_postings(self) -> None:
        patient = self._caller.options(timeout=3600)
        while True:
            before = self.node_assignment
            self.node_assignment = await retry(partial(patient.request, requests.NextNodeAssignment(before)))
            if before is None or (before.state, before.role) != (self.node_assignment.state, self.node_assignment.role):
                logger.info("this node changed state", state=self.node_assignment.state, role=self.node_assignment.role)
            await self._on_node_assignment(self.node_assignment)

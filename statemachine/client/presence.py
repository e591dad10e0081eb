"""Keeps this node READY: it registers, renews its session, and registers again if that has lapsed."""

import asyncio
import contextlib

from statemachine.client.caller import Caller
from statemachine.client.connection import insist
from statemachine.kernel.errors import Error, NotFound
from statemachine.kernel.transaction import SECOND
from statemachine.logs import logger
from statemachine.model import nodes, sessions
from statemachine.model.resources import Resources
from statemachine.version import VERSION
from transports.address import Address

GOODBYE = 2.0
"""How long a stopping node tries to tell the cluster."""


class Presence:
    def __init__(
        self, caller: Caller, node_id: str, address: Address, capacity: Resources, labels: dict[str, str]
    ) -> None:
        self._caller, self._node_id = caller, node_id
        self._offer = address, VERSION, capacity, tuple(sorted(labels.items()))
        self.registered = asyncio.Event()

    async def run(self) -> None:
        while True:
            with contextlib.suppress(NotFound):
                await self._hold_session()
            self.registered.clear()
            logger.warning("this node's session has lapsed")
            await asyncio.sleep(0.1)

    async def announce_stop(self) -> None:
        """Without a quorum, the node stops all the same."""
        with contextlib.suppress(Error):
            await self._caller.options(timeout=GOODBYE).call(nodes.stop, self._node_id)

    async def _hold_session(self) -> None:
        ttl = await insist(lambda: self._caller.call(nodes.register, self._node_id, *self._offer))
        self.registered.set()
        logger.info("this node is ready")
        while True:
            await asyncio.sleep(ttl / SECOND / 4)
            await insist(lambda: self._caller.call(sessions.renew, self._node_id))

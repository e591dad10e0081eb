"""A runner's one link to a gateway: found, kept, and moved when the cluster says so."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from random import Random
from typing import NamedTuple

from statemachine.client.rpc.tls import check_incarnation, dial_manager
from statemachine.kernel.errors import Duplicate, Error, Removed, Unavailable
from statemachine.model.cluster.gateways import GatewayPreference
from statemachine.model.cluster.instances import Instance
from statemachine.model.cluster.nodes import id_of
from statemachine.protocol import handshake
from statemachine.protocol.requests.cluster import NodeAssignment
from statemachine.protocol.routes import all_routes, routes
from statemachine.runtime.backoff import Backoff
from statemachine.runtime.concurrency import Signal
from statemachine.runtime.logs import logger
from transports import dialling
from transports.address import Address
from transports.link import DialAddress, Link

MAX_REDIRECTS = 2
_FIRST_REDIAL, _MAX_REDIAL = 0.1, 1.0
_BRIEF_LINK, _SUSPECT = 2 * _MAX_REDIAL, 5
"""So many links in a row that end so soon are no blip."""
_HANDOVER_TIMEOUT = 0.2


class Dialled(NamedTuple):
    manager: str
    address: Address
    link: Link


class GatewayLink:
    def __init__(
        self,
        node_id: str,
        incarnation: str,
        managers: Mapping[str, Address],
        dialled: Mapping[str, Address],
        dial: DialAddress,
        random: Random,
        instance: Callable[[], Instance | None] = lambda: None,
    ) -> None:
        self._instance = instance
        self._node_id, self._incarnation, self._dial, self._random = node_id, incarnation, dial, random
        self._managers, self._dialled = dict(managers), dialled
        self._last: Dialled | None = None
        self._linked_at = self._spread = 0.0
        self._sent_to: str | None = None
        self._failed: list[str] = []
        """The managers that have answered and then let this runner down, the latest last."""
        self._changed = Signal()
        self.error = "it has not dialled a manager yet"

    @property
    def gateway(self) -> Dialled | None:
        return self._last if self._last and not self._last.link.closed.done() else None

    def addresses(self) -> list[Address]:
        """Where a manager may be. The last gateway comes first, unless it has failed."""
        ranks = {manager: rank for rank, manager in enumerate(self._failed, 1)}
        shuffled = self._random.sample(sorted(self._managers), len(self._managers))
        order = sorted(shuffled, key=lambda each: (ranks.get(each, 0), not self._was_served_by(each)))
        return all_routes({manager: self._managers[manager] for manager in order}, self._dialled)

    async def run(self) -> None:
        """Raises `Removed` or `Duplicate` once this node knows that it is."""
        loop, backoff, brief_links = asyncio.get_running_loop(), Backoff(_FIRST_REDIAL, _MAX_REDIAL), 0
        while True:
            try:
                self._last = await self._find_gateway()
            except (Removed, Duplicate):
                raise
            except Error as error:
                if self.error != (reason := str(error)):
                    logger.warning("cannot reach a gateway", cause=reason)
                self.error = reason
                await asyncio.sleep(next(backoff) * self._random.uniform(0.5, 1))
                continue
            self._linked_at, self._failed = loop.time(), []
            backoff.reset()
            logger.info("connected to a gateway", address=str(self._last.address))
            self._changed.fire()
            with contextlib.closing(self._last.link) as link:
                reason = await link.wait_closed()
            logger.info("left a gateway", address=str(self._last.address), reason=reason)
            self.error = f"the link to its gateway has ended: {reason}"
            brief_links = 0 if self._sent_to or loop.time() - self._linked_at > _BRIEF_LINK else brief_links + 1
            if brief_links == _SUSPECT:
                logger.warning("the link to a gateway keeps ending")
            if self._spread and not self._sent_to:  # So many handshakes at once would all time out.
                await asyncio.sleep(self._spread * self._random.random())
            if brief_links > 1:  # Each greeting costs the cluster an entry in its log.
                await asyncio.sleep(backoff.delay_after(brief_links))

    async def open_link(self) -> Link:
        await self._changed.until(lambda: self.gateway, _HANDOVER_TIMEOUT)
        if self.gateway is None:
            raise Unavailable(f"this runner has no gateway: {self.error}")
        return self.gateway.link

    async def open_reader(self, purpose: str = handshake.CLIENT) -> Dialled:
        """A link of its own, so that its cursors end with it, and it can't speak for this node."""
        found = await self._dial_first(self.addresses(), None)
        await self._await_welcome(found, handshake.Hello(purpose=purpose))
        return found

    def learn(self, manager: str, address: Address) -> None:
        self._managers[manager] = address

    def follow(self, node_assignment: NodeAssignment) -> None:
        self._managers, self._incarnation = dict(node_assignment.managers), node_assignment.incarnation
        self._spread = node_assignment.redial_spread
        if self.gateway and node_assignment.gateway not in (None, self.gateway.manager):
            self._sent_to = node_assignment.gateway
            self.gateway.link.close("this runner was sent to another")

    def give_up(self, silent_since: float) -> None:
        """Leave the gateway, if it is the one that has not answered since then."""
        if self.gateway and self._linked_at <= silent_since:
            self._note_failure(self.gateway.manager)
            self.gateway.link.close("it does not answer, or has no quorum")

    async def _find_gateway(self) -> Dialled:
        sent_to, self._sent_to = self._sent_to, None
        if sent_to is None:
            first = await self._dial_first(self.addresses(), None)
            sent_to = await self._greet(
                first, GatewayPreference.STAY if self._was_served_by(first.manager) else GatewayPreference.ANY
            )
            if sent_to is None:
                return first
            origin, redirects = first.manager, MAX_REDIRECTS
        else:
            origin, redirects = self._last.manager if self._last else sent_to, 1
        for redirects_left in reversed(range(redirects)):
            if sent_to in self._failed:
                break
            try:
                found = await self._dial_one(sent_to)
                further = await self._greet(found, GatewayPreference.ANY if redirects_left else GatewayPreference.STAY)
            except Unavailable as error:
                logger.info("cannot follow a redirect", cause=str(error))
                break
            if further is None:
                return found
            origin, sent_to = found.manager, further
        found = await self._dial_one(origin)
        await self._greet(found, GatewayPreference.STUCK)
        return found

    async def _greet(self, dialled: Dialled, preference: GatewayPreference) -> str | None:
        """Returns the gateway to go to instead, and then the link is closed."""
        hello = handshake.Hello(runner=self._node_id, preference=preference, instance=self._instance())
        welcome = await self._await_welcome(dialled, hello)
        self._managers.setdefault(dialled.manager, dialled.address)
        if welcome.redirect is None:
            return None
        dialled.link.close()
        self.learn(*welcome.redirect)
        return welcome.redirect[0]

    async def _await_welcome(self, dialled: Dialled, hello: handshake.Hello) -> handshake.Welcome:
        try:
            welcome = await handshake.greet(dialled.link, hello)
            check_incarnation(welcome, self._incarnation)
        except (Removed, Duplicate):
            raise
        except (Error, OSError) as error:
            dialled.link.close()
            self._note_failure(dialled.manager)
            raise Unavailable(f"{dialled.address}: {str(error) or 'it does not answer'}") from None
        return welcome

    async def _dial_one(self, manager: str) -> Dialled:
        return await self._dial_first(routes(manager, self._managers.get(manager), self._dialled), manager)

    async def _dial_first(self, addresses: list[Address], manager: str | None) -> Dialled:
        if not addresses:
            raise Unavailable("no manager's address is known")
        dial = partial(dial_manager, self._dial, manager=manager)
        address, link = await dialling.first_to_answer(addresses, dial, dialling.HEAD_START + self._spread / 4)
        assert link.peer is not None
        return Dialled(id_of(link.peer.name), address, link)

    def _was_served_by(self, manager: str) -> bool:
        return self._last is not None and self._last.manager == manager

    def _note_failure(self, manager: str) -> None:
        self._failed = [*(other for other in self._failed if other != manager), manager]

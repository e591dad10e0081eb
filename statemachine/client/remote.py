"""Reaching a cluster over TLS, through whichever of its managers can serve."""

import asyncio
import random
import ssl
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

from statemachine.client import credentials
from statemachine.client.connection import Connection
from statemachine.kernel.errors import Invalid, Unavailable
from statemachine.model.nodes import MANAGER
from statemachine.protocol.greeting import Welcome
from transports import tls
from transports.address import Address
from transports.link import Link

_DIAL_PATIENCE = 2.0
_HEAD_START = 0.2


class Gateways:
    """Each dial begins with the next manager. If that one is slow to answer, the others are tried beside it."""

    def __init__(self, context: ssl.SSLContext, known: Callable[[], Iterable[Address]], *, learn: bool) -> None:
        self._context, self._known, self._learn = context, known, learn
        self._learnt: tuple[Address, ...] = ()
        self._incarnation = ""
        self._turn = random.SystemRandom().randrange(2**16)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        found = credentials.read(path)
        try:
            addresses = [Address.parse(text) for text in found.managers]
            if not addresses or not found.authority:
                raise ValueError("it names no manager, or no CA")
            context = tls.client_context(found.authority.encode(), (found.certificate.encode(), found.key.encode()))
        except (ValueError, ssl.SSLError) as error:
            raise Invalid(f"{path} is damaged: {error}") from None
        return cls(context, lambda: addresses, learn=True)

    def connection(self) -> Connection:
        return Connection(self._dial, welcomed=self._welcomed)

    async def _dial(self) -> Link:
        addresses = list(dict.fromkeys([*self._known(), *self._learnt]))
        attempts: list[asyncio.Task[Link]] = []
        winner = None
        try:
            while not (winner := next(filter(_has_link, attempts), None)):
                if untried := len(addresses) - len(attempts):
                    self._turn += 1
                    attempts.append(asyncio.create_task(self._dial_one(addresses[self._turn % len(addresses)])))
                if not (pending := [attempt for attempt in attempts if not attempt.done()]):
                    return attempts[-1].result()
                await asyncio.wait(pending, timeout=_HEAD_START if untried else None, return_when="FIRST_COMPLETED")
            return winner.result()
        finally:
            for attempt in attempts:
                if attempt is not winner:
                    attempt.add_done_callback(_discard)
                    attempt.cancel()

    async def _dial_one(self, address: Address) -> Link:
        try:
            async with asyncio.timeout(_DIAL_PATIENCE):
                link = await tls.dial(address, self._context)
        except ssl.SSLCertVerificationError as error:
            raise Unavailable(f"{address} is not a manager of this cluster: {error.verify_message}") from None
        except OSError as error:
            cause = "nothing listens there" if isinstance(error, ConnectionRefusedError) else error.strerror
            raise Unavailable(f"cannot reach {address}: {cause or 'it does not answer'}") from None
        if link.peer is None or link.peer.role != MANAGER:
            link.close()
            raise Unavailable(f"{address} is not a manager")
        return link

    def _welcomed(self, welcome: Welcome) -> None:
        if welcome.incarnation < self._incarnation:
            raise Unavailable("a manager is left over from before the cluster was restored or recovered")
        self._incarnation = welcome.incarnation
        if self._learn:
            self._learnt = welcome.managers


def _has_link(attempt: "asyncio.Task[Link]") -> bool:
    return attempt.done() and not attempt.cancelled() and attempt.exception() is None


def _discard(attempt: "asyncio.Task[Link]") -> None:
    if _has_link(attempt):
        attempt.result().close()

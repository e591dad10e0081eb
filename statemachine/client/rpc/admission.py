"""Sends a request to a manager without a client certificate, as one must to join or to replace a certificate."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

from statemachine.client.rpc.tls import dial_manager
from statemachine.kernel.errors import OutcomeUnknown, Unavailable
from statemachine.protocol import handshake
from statemachine.protocol.requests import cluster as requests
from statemachine.protocol.requests.cluster import Request, T
from statemachine.protocol.rpc import client_channel
from transports import dialling, tls
from transports.address import Address
from transports.link import Link


async def ask(managers: list[Address], authority: bytes, request: Callable[[Link], Request[T]], timeout: float) -> T:
    """Send one request to the first of `managers` that answers, after verifying it against the CA `authority`.

    `request` builds the request from the open link, so that a signature can cover the manager's key.
    """
    if not managers:
        raise Unavailable("no manager's address is known")
    dial = partial(dial_manager, partial(tls.dial, context=tls.client_context(authority)))
    address, link = await dialling.first_to_answer(managers, dial)
    with contextlib.closing(link):
        try:
            await handshake.greet(link, handshake.Hello())
        except OSError as error:
            raise Unavailable(f"cannot reach {address}: {tls.why_unreachable(error)}") from None
        try:
            async with client_channel(link) as channel, asyncio.timeout(timeout):
                return await requests.ask(channel, request(link))
        except TimeoutError:
            raise OutcomeUnknown("it did not answer") from None

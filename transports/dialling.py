"""Dials several alternative addresses with staggered starts ("happy eyeballs"), and keeps the first link."""

import asyncio
from collections.abc import Sequence

from transports.address import Address
from transports.link import DialAddress, Link

TIMEOUT = 2.0
"""The number of seconds that callers allow for dialling one address."""
HEAD_START = 0.2
"""The number of seconds to wait for one address before the next is dialled as well."""


async def first_to_answer(
    addresses: Sequence[Address], dial: DialAddress, head_start: float = HEAD_START
) -> tuple[Address, Link]:
    """Return the first of `addresses` that accepts a connection, with its link.

    The addresses are dialled in order. The next attempt starts when one fails or after `head_start` seconds, and slow
    attempts keep running. If all attempts fail, the first address's error is raised.
    """
    attempts: list[asyncio.Future[Link]] = []
    winner = None
    try:
        while not (winner := next(filter(_has_link, attempts), None)):
            if untried := len(addresses) - len(attempts):
                attempts.append(asyncio.ensure_future(dial(addresses[len(attempts)])))
                if attempts[-1].done():  # On a loop with eager tasks, it may have ended already.
                    continue
            if not (pending := [attempt for attempt in attempts if not attempt.done()]):
                winner = attempts[0]
                break
            await asyncio.wait(pending, timeout=head_start if untried > 1 else None, return_when="FIRST_COMPLETED")
        return addresses[attempts.index(winner)], winner.result()
    finally:
        for attempt in attempts:
            if attempt is not winner:
                attempt.add_done_callback(_discard)
                attempt.cancel()


def _has_link(attempt: "asyncio.Future[Link]") -> bool:
    return attempt.done() and not attempt.cancelled() and attempt.exception() is None


def _discard(attempt: "asyncio.Future[Link]") -> None:
    if _has_link(attempt):
        attempt.result().close()

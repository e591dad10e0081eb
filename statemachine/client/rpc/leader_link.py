"""A second link, straight to the leader, over which a busy client sends its writes.

A write through a follower makes two more hops. So a client that writes often asks its gateway who leads, and connects
there too. The gateway answers a second request when the leader changes, and the link is then closed. A frozen leader
therefore holds writes up no longer than it would through the gateway.

The link only saves time. Writes go through the gateway while there is none, as when the leader is full or cannot be
reached from here, and a write that loses the link is resent as after any lost connection.
"""

import asyncio
import contextlib
import math

from statemachine.client.rpc.connection import Connection, DialLeader, await_error
from statemachine.kernel.errors import Error
from statemachine.protocol.requests.store import AwaitOtherLeader
from statemachine.protocol.rpc import ask, refuse_requests
from statemachine.runtime.backoff import Backoff
from statemachine.runtime.concurrency import race
from transports.channel import Channel

BUSY_BATCHES, _BUSY_SECONDS = 16, 2.0
"""A client is busy once it has sent this many batches of writes within this many seconds."""
_IDLE_SECONDS = 30.0


class LeaderLink:
    """Chooses the channel for each batch of writes, and keeps a link to the leader while the client is busy."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._now = connection, asyncio.get_running_loop().time
        self._direct: Channel | None = None
        self._batches, self._counted_since = 0, self._now()
        self._next_try, self._backoff = 0.0, Backoff(1.0, 300.0)

    async def channel(self) -> Channel:
        """Return the channel on which to send a batch now."""
        self._batches += 1
        if self._direct is not None and not self._direct.link.closed.done():
            return self._direct
        if (dial := self._connection.dial_leader) and (now := self._now()) >= self._next_try:
            if now - self._counted_since > _BUSY_SECONDS:
                self._batches, self._counted_since = 1, now
            if self._batches >= BUSY_BATCHES:
                self._next_try = math.inf
                self._connection.spawn(lambda: self._keep(dial))
        return await self._connection.channel()

    async def _keep(self, dial: DialLeader) -> None:
        """Keep one link for as long as it is of use. Each try that fails doubles the pause before the next."""
        with contextlib.suppress(Error, OSError):
            await race(self._follow_leader(dial), self._await_idle())
            self._backoff.reset()
        self._direct, self._next_try = None, self._now() + next(self._backoff)

    async def _follow_leader(self, dial: DialLeader) -> None:
        gateway = await self._connection.channel()
        if (leader := await ask(gateway, AwaitOtherLeader(None))) is None:
            return
        with contextlib.closing(await dial(*leader)) as link:
            self._direct = direct = Channel(link)
            await race(ask(gateway, AwaitOtherLeader(leader[0])), self._serve(direct))

    async def _serve(self, direct: Channel) -> None:
        raise ConnectionError(await race(direct.run(refuse_requests), await_error(direct)))

    async def _await_idle(self) -> None:
        sent = -1
        while sent != self._batches:
            sent = self._batches
            await asyncio.sleep(_IDLE_SECONDS)

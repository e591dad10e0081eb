"""A simulated network. A link behaves like TCP: a partition stalls it, and after a while it breaks.

Raft's own messages can also be dropped, repeated and reordered, as they can be when a link is replaced.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Coroutine
from random import Random
from typing import Any

import msgspec

from statemachine.testing.simulator.world import Loop, World
from transports import channel, frames
from transports.link import Identity, Link

STALL_LIMIT = 5.0
_DIAL_TIMEOUT = 1.0

Route = tuple[str, str]
"""From one host to another."""
Attend = Callable[[Link], Coroutine[Any, Any, object]]


class NetworkPort:
    """One process's place on the network."""

    def __init__(self, host: str, loop: Loop, identity: Identity | None = None) -> None:
        self.host, self.loop, self.identity = host, loop, identity
        self.key = host
        self.up = True
        self.links: dict[SimulatedLink, None] = {}


class SimulatedNetwork:
    def __init__(self, world: World, seed: int, counts: Counter[str]) -> None:
        self.world, self.counts = world, counts
        self.blocked: set[Route] = set()
        self.delays: dict[Route, float] = {}
        self.disorder = 0.0
        """The share of Raft's messages that are dropped, repeated or overtaken."""
        self._seed = seed
        self._randoms: dict[Route, Random] = {}
        self._stalled: dict[SimulatedLink, None] = {}

    def random(self, route: Route) -> Random:
        if route not in self._randoms:
            self._randoms[route] = Random(f"{self._seed} {route}")
        return self._randoms[route]

    def latency(self, route: Route) -> float:
        return (0.001 + self.delays.get(route, 0)) * (0.2 + self.random(route).random())

    def cut(self, side: list[str], other_side: list[str], *, one_way: bool = False) -> None:
        self.blocked |= {(a, b) for a in side for b in other_side}
        if not one_way:
            self.blocked |= {(b, a) for a in side for b in other_side}

    def heal(self, keep: frozenset[Route] = frozenset()) -> None:
        self.blocked &= keep
        self.delays.clear()
        self.disorder = 0
        stalled, self._stalled = self._stalled, {}
        for link in stalled:
            link.pump()

    def stall(self, link: "SimulatedLink") -> None:
        self._stalled[link] = None

    async def dial(
        self, source: NetworkPort, host: str, listener: Callable[[], tuple[NetworkPort, Attend] | None]
    ) -> Link:
        there, back = (source.host, host), (host, source.host)
        await asyncio.sleep(self.latency(there) + self.latency(back))
        if there in self.blocked or back in self.blocked or not source.up:
            await asyncio.sleep(_DIAL_TIMEOUT)
            raise TimeoutError
        if (listening := listener()) is None:
            raise ConnectionRefusedError("connection refused")
        target, attend = listening
        near, far = SimulatedLink(self, source, target), target.loop.call(SimulatedLink, self, target, source)
        near.other, far.other = far, near
        target.loop.create_task(attend(far)).add_done_callback(lambda _: far.close())
        return near

    def unplug(self, port: NetworkPort, *, silently: bool) -> None:
        """A process has died. If its machine has too, nobody tells its peers."""
        port.up = False
        for link in list(port.links):
            link.sever(STALL_LIMIT if silently else 0.001)


class SimulatedLink(Link):
    other: "SimulatedLink"

    def __init__(self, network: SimulatedNetwork, port: NetworkPort, remote: NetworkPort) -> None:
        super().__init__()
        self.peer = remote.identity
        self.key = remote.key
        self._network, self._port, self._route = network, port, (port.host, remote.host)
        self._outside = network.world.loop
        self._flying: deque[tuple[float, bytes | None]] = deque()
        """Frames with the time at which they arrive. None closes the link."""
        self._stalls = 0
        port.links[self] = None

    def send(self, frame: bytes) -> None:
        frames.check_size(len(frame))
        if self.closed.done() or not self._port.up:
            return
        network, random = self._network, self._network.random(self._route)
        if network.disorder and random.random() < network.disorder and _is_notice(frame):
            fate = random.choice(["message dropped", "message repeated", "message overtaken"])
            network.counts[fate] += 1
            if fate != "message dropped":
                self._outside.call_later(random.choice([0.002, 0.05, 2]) * random.random(), self._launch, frame)
            if fate != "message repeated":
                return
        self._launch(frame)

    async def drain(self) -> None:
        """The simulated network has no limit on what is in flight."""

    def sever(self, noticed_after: float) -> None:
        """Break the link. The other end finds out later."""
        self._outside.call_later(noticed_after, self.other.close_soon)
        self.close_soon()

    def close_soon(self) -> None:
        self._port.loop.call_soon(self.close, "the connection was reset")

    def pump(self) -> None:
        if self._flying and self._route in self._network.blocked:
            self._network.stall(self)
            self._outside.call_later(STALL_LIMIT, self._give_up, self._stalls)
            return
        self._stalls += 1
        while self._flying and self._flying[0][0] <= self._outside.time() + 1e-9:
            frame = self._flying.popleft()[1]
            if frame is None:
                self.other.close_soon()
            elif self.other._port.up:
                self.other._port.loop.call_soon(self.other.deliver, frame)
        if self._flying:
            self._outside.call_at(self._flying[0][0], self.pump)

    def _launch(self, frame: bytes | None) -> None:
        self._flying.append((self._outside.time() + self._network.latency(self._route), frame))
        if len(self._flying) == 1:
            self._outside.call_at(self._flying[0][0], self.pump)

    def _give_up(self, stalls: int) -> None:
        if stalls == self._stalls and self._flying:
            self._flying.clear()
            self.sever(1.0)

    def _disconnect(self) -> None:
        self._port.links.pop(self, None)
        if self._port.up:
            self._launch(None)


def _is_notice(frame: bytes) -> bool:
    try:
        return channel.decode_frame(frame)[0] is channel.Kind.NOTICE
    except msgspec.DecodeError:  # A greeting.
        return False

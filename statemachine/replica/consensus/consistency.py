"""Compares the managers' digests: when an operator asks, and regularly on its own."""

import asyncio
from collections import Counter

from statemachine.kernel.errors import Diverged, Error
from statemachine.model.cluster import nodes
from statemachine.protocol.requests import cluster as requests
from statemachine.protocol.types import Consistency
from statemachine.raft.engine import Engine
from statemachine.replica.consensus.fsm import Store
from statemachine.replica.consensus.peers import Peers
from statemachine.runtime.logs import logger

INTERVAL = 5.0
_TIMEOUT = 3.0


class ConsistencyChecker:
    def __init__(self, engine: Engine, store: Store, peers: Peers) -> None:
        self._engine, self._store, self._peers = engine, store, peers
        self.disagreeing: list[str] = []
        """The managers whose digest differed from this node's at the last audit."""

    async def digest_at(self, index: int) -> str | None:
        await self._store.reach(index, _TIMEOUT)
        return self._store.digest_at(index)

    async def check(self) -> Consistency:
        index, digests = await self._gather([node.voter for node in nodes.managers(self._store.view)])
        named = {nodes.name_of(self._store.view, node_id): digest for node_id, digest in digests.items()}
        return Consistency(len(set(digests.values())) == 1, index, dict(sorted(named.items())))

    async def run(self) -> None:
        """Stops the engine with `Diverged` when a quorum agrees on a digest that is not this node's."""
        engine, agreed = self._engine, 0
        while True:
            await engine.role_changed.until(lambda: engine.leader is not None)
            voters = engine.voters
            index, digests = await self._gather(voters)
            mine = digests[engine.me]
            others = {voter: digest for voter, digest in digests.items() if digest not in (None, mine)}
            self.disagreeing = [nodes.name_of(self._store.view, voter) for voter in others]
            counts = Counter(digest for voter, digest in digests.items() if digest and voter in voters)
            quorums = next((digest for digest, count in counts.items() if 2 * count > len(voters)), None)
            if quorums == mine:
                agreed = index
            elif quorums:
                engine.stop_diverged(_diverged(index), agreed, index, quorums)
            if others:
                logger.error("the state differs from another manager's", index=index, managers=self.disagreeing)
            await asyncio.sleep(INTERVAL)

    async def _gather(self, managers: list[str] | tuple[str, ...]) -> tuple[int, dict[str, str | None]]:
        index, mine = self._store.index, self._store.state.digest
        others = [manager for manager in managers if manager != self._engine.me]
        answers = await asyncio.gather(*(self._ask(manager, index) for manager in others))
        return index, {self._engine.me: mine, **dict(zip(others, answers, strict=True))}

    async def _ask(self, manager: str, index: int) -> str | None:
        if (channel := self._peers.channel(manager)) is None:
            return None
        try:
            async with asyncio.timeout(_TIMEOUT):
                return await requests.ask(channel, requests.GetDigest(index))
        except (Error, TimeoutError):
            return None


def _diverged(index: int) -> Diverged:
    return Diverged(
        f"this node's state differs from the other managers' at index {index}, so it has stopped serving.\n"
        "If its app's code differs from theirs, put that right and start it again. Otherwise run `raftctl node rm` for "
        "it on another manager, delete this data directory, and join again."
    )

"""Keeps Raft's voters in step with the managers in the state: learners are promoted, and leavers taken out."""

import asyncio
import contextlib

from statemachine.kernel.errors import Conflict, Unavailable
from statemachine.kernel.hooks import AsyncLeadership
from statemachine.logs import logger
from statemachine.model import nodes
from statemachine.model.nodes import Node
from statemachine.raft.engine import Engine
from statemachine.replica.proposer import Proposer
from statemachine.replica.store import Store


class Membership:
    def __init__(self, engine: Engine, store: Store, proposer: Proposer) -> None:
        self._engine, self._store, self._proposer = engine, store, proposer

    def live_voters(self) -> list[str]:
        answering = self._engine.responsive()
        return [voter for voter in self._engine.voters if voter == self._engine.me or voter in answering]

    async def hand_over(self, reference: str | None) -> str:
        """Pass leadership to the node named, or else to the voter that is furthest along."""
        engine = self._engine
        await engine.read_index()
        matches = {voter: match for voter, match in engine.responsive().items() if voter in engine.voters}
        if reference is None:
            if not matches:
                raise Conflict("there is no other voting manager that answers")
            successor = max(matches, key=matches.__getitem__)
        else:
            node = nodes.resolve(self._store.view, reference)
            if node.id not in engine.voters or node.leaving:
                raise Conflict(f"{node.name} cannot lead: it is not a voting manager")
            if not await engine.stepped.until(lambda: node.id in self.live_voters(), engine.settings.election_timeout):
                raise Conflict(f"{node.name} cannot lead: it does not answer")
            successor = node.id
        if successor != engine.me:
            await engine.hand_over(successor)
        return successor

    async def begin_removal(self, node_id: str) -> None:
        engine, term = self._engine, self._engine.term
        await engine.read_index()
        node = self._store.view.get(nodes.nodes, node_id)
        if node is None or node.leaving:
            return
        # A new leader has yet to hear from some of its followers.
        await engine.stepped.until(lambda: not self._objection(node) or not engine.leading, engine.settings.heartbeat)
        if engine.leading and (objection := self._objection(node)):
            raise Conflict(objection)
        await self._proposer.call(term, nodes.leave, node_id)

    async def follow_managers(self, leader: AsyncLeadership) -> None:
        async for _ in leader.changes(nodes.nodes):
            while pending := [n for n in nodes.managers(leader.view) if n.leaving or n.id not in self._engine.voters]:
                commit = self._engine.commit
                await asyncio.sleep(self._engine.settings.heartbeat / 2)
                for node in pending:
                    with contextlib.suppress(Unavailable):
                        await self._move(leader, node.id, commit)

    async def _move(self, leader: AsyncLeadership, node_id: str, recent_commit: int) -> None:
        engine = self._engine
        node = leader.view.get(nodes.nodes, node_id)
        if node is None or not engine.voters_settled:
            return
        if not node.leaving:
            if await self._keeps_up(node_id, recent_commit):
                await engine.change_voters((*engine.voters, node_id))
                logger.info("a learner now votes", node=node.name)
        elif node_id not in engine.voters:
            await leader.call(nodes.forget, node_id)
        elif self._objection(node):
            return
        elif node_id == engine.me:
            with contextlib.suppress(Conflict):
                await self.hand_over(None)
        else:
            await engine.change_voters(tuple(voter for voter in engine.voters if voter != node_id))
            logger.info("a manager no longer votes", node=node.name)

    async def _keeps_up(self, learner: str, recent_commit: int) -> bool:
        """Whether a learner has what had committed a moment ago, and is alive right now."""
        engine = self._engine
        if engine.responsive().get(learner, 0) < recent_commit:
            return False
        return await engine.probe(learner)

    def _objection(self, node: Node) -> str | None:
        """Why taking away this node's vote would leave no live quorum."""
        if node.id not in self._engine.voters:
            return None
        remaining = len(self._engine.voters) - 1
        live = sum(voter != node.id for voter in self.live_voters())
        if not remaining:
            return f"{node.name} is the only voting manager, so it cannot be removed"
        if 2 * live > remaining:
            return None
        return (
            f"removing {node.name} would leave {remaining} managers, whose quorum is {remaining // 2 + 1}, "
            f"but only {live} of them answer.\nStart or remove those that don't, first."
        )

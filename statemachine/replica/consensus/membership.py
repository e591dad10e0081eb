"""Keeps Raft's set of voters in step with the manager records in the replicated state.

Commands only record what is wanted: that a node is a manager, or that it is being removed or demoted. A leader hook
then changes the voters, one at a time. A new manager is a learner until it has caught up. A departing manager loses its
vote before its record changes, and only if the remaining voters have a quorum that answers.
"""

import asyncio
import contextlib
from typing import Concatenate

from statemachine.kernel import App, AsyncLeadership
from statemachine.kernel.commands import Command, P
from statemachine.kernel.errors import Conflict, OutcomeUnknown, Unavailable
from statemachine.kernel.steps import in_slices
from statemachine.kernel.views import freeze
from statemachine.model.cluster import nodes, roles
from statemachine.model.cluster.nodes import Node
from statemachine.model.files import sets, views as file_views
from statemachine.raft.engine import Engine
from statemachine.replica.consensus.fsm import Store
from statemachine.replica.consensus.proposer import Proposer, TermProposer
from statemachine.runtime.logs import logger
from statemachine.runtime.pacing import Pacer


class Membership:
    """The leader's changes to the voters, and transfers of leadership. `app` declares its two leader hooks."""

    def __init__(self, engine: Engine, store: Store, proposer: Proposer) -> None:
        self._engine, self._store, self._proposer = engine, store, proposer
        self.app = App("raftctl.membership")
        self.app.while_leader(self._follow_managers)
        self.app.while_leader(self._hand_over_on_slow_disk)

    def live_voters(self) -> list[str]:
        """Return the voters that the leader has heard from recently, itself included."""
        answering = self._engine.responsive()
        return [voter for voter in self._engine.voters if voter == self._engine.me or voter in answering]

    async def hand_over(self, reference: str | None) -> str:
        """Transfer leadership to the named node, or else to the most up-to-date voter, and return that node's ID."""
        engine = self._engine
        present = await engine.confirm_members()
        managers = nodes.managers(self._store.view)
        eligible = [node.voter for node in managers if node.voter in engine.voters and not node.gives_up_vote]
        if reference is None:
            matches = {
                peer: match for peer, match in engine.responsive().items() if peer in eligible and peer in present
            }
            if not matches:
                raise Conflict("there is no other voting manager that answers")
            successor = max(matches, key=matches.__getitem__)
        else:
            node = nodes.resolve(self._store.view, reference)
            if node.voter not in eligible or node.voter not in present:
                why = "it does not answer" if node.voter in eligible else "it is not a voting manager"
                raise Conflict(f"{node.name} cannot lead: {why}")
            successor = node.voter
        if successor != engine.me:
            await engine.hand_over(successor)
        return nodes.id_of(successor)

    async def propose_vote_removal(
        self, command: Command[Concatenate[str, P], None], node_id: str, /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Propose a command that begins to remove or demote a node, unless no live quorum would be left."""
        term = self._engine.term
        present = await self._engine.confirm_members()
        node = self._store.view.get(nodes.nodes, node_id)
        if node is None or node.leaving:
            return
        if refusal := self._check_quorum_without(node, present):
            raise refusal
        await TermProposer(self._proposer, term).call(command, node_id, *args, **kwargs)

    async def check_files_remain(self, node_id: str) -> None:
        """Raise `Conflict` if no other manager that answers has some stored files that this node holds."""
        view = self._store.view
        if (node := view.get(nodes.nodes, node_id)) is None or node.role != nodes.MANAGER or node.gives_up_vote:
            return
        if any(view.items(sets.sets)):
            present = await self._engine.confirm_members()
            if refusal := self._check_quorum_without(node, present):
                raise refusal
            with contextlib.closing(freeze(self._store.view)) as frozen:
                await in_slices(file_views.check_copies_remain(frozen, node, present), Pacer().pause)

    async def _follow_managers(self, leader: AsyncLeadership) -> None:
        """Promote learners and remove departing voters, for as long as this node leads."""
        async for _ in leader.changes(nodes.nodes):
            while pending := list(filter(self._is_pending, nodes.managers(leader.view))):
                recent_commit = self._engine.commit
                await asyncio.sleep(self._engine.settings.heartbeat / 3)
                for node in pending:
                    with contextlib.suppress(Unavailable, Conflict, OutcomeUnknown):  # The loop retries.
                        if node.gives_up_vote:
                            await self._remove_voter(leader, node)
                        else:
                            await self._promote_learner(node, recent_commit)

    async def _hand_over_on_slow_disk(self, _: AsyncLeadership) -> None:
        """Hand over leadership when this node's disk is much slower than another voter's, or is full."""
        while True:
            await self._engine.await_slow_disk()
            logger.warning("handing over leadership", cause=self._engine.disk_problem())
            with contextlib.suppress(Unavailable, Conflict, OutcomeUnknown):  # The loop retries.
                await self.hand_over(None)

    def _is_pending(self, manager: Node) -> bool:
        return manager.gives_up_vote or manager.voter not in self._engine.voters

    async def _promote_learner(self, node: Node, recent_commit: int) -> None:
        """Make a learner a voter if it has the log up to `recent_commit`, and answers a fresh heartbeat."""
        engine = self._engine
        if engine.responsive().get(node.voter, 0) >= recent_commit and node.voter in await engine.confirm_members():
            await engine.change_voters((*engine.voters, node.voter))
            logger.info("a learner now votes", node=node.name)

    async def _remove_voter(self, leader: AsyncLeadership, node: Node) -> None:
        """Take the next step in removing or demoting a manager: hand over, drop its vote, or update its record.

        The vote goes before the record, because a node that had been told to stop could not help to commit that change.
        """
        engine = self._engine
        if node.voter not in engine.voters:
            if engine.voters_settled:
                await leader.call(roles.finish_removal if node.leaving else roles.finish_demotion, node.id)
        elif self._check_quorum_without(node, await engine.confirm_members()):
            return
        elif node.voter == engine.me:
            await self.hand_over(None)
        else:
            await engine.change_voters(tuple(voter for voter in engine.voters if voter != node.voter))
            logger.info("a manager no longer votes", node=node.name)

    def _check_quorum_without(self, node: Node, present: set[str]) -> Conflict | None:
        """Return an error if removing this node's vote would leave no quorum among the `present` voters."""
        if node.voter not in self._engine.voters:
            return None
        remaining = set(self._engine.voters) - {node.voter}
        live = len(remaining & present)
        if not remaining:
            return Conflict(
                f"{node.name} is the only voting manager, so it cannot be removed or demoted", code="last_voter"
            )
        if 2 * live > len(remaining):
            return None
        return Conflict(
            f"taking the vote from {node.name} would leave {len(remaining)} managers, "
            f"whose quorum is {len(remaining) // 2 + 1}, but only {live} of them answer.\n"
            "First start or remove the managers that do not answer.",
            code="quorum_would_be_lost",
        )

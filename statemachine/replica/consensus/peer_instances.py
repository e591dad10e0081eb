"""Lets only one process speak Raft for each voter, and never a process whose disk lacks what the voter had synced.

An instance is one start of a node. If a data directory is copied, two live instances of a voter could each vote in the
same term, and an older copy could vote against entries that the original acknowledged. So a manager checks each peer's
handshake before the link carries any Raft message. It compares the peer with the instance that the replicated state
names, with the links that it already has, and with the terms and entries that it has seen that voter acknowledge.
"""

import asyncio
from collections import defaultdict
from dataclasses import dataclass

from statemachine.kernel.errors import Invalid, OutcomeUnknown, Unavailable
from statemachine.model.cluster import identity, nodes
from statemachine.model.cluster.instances import Instance
from statemachine.protocol.requests import cluster as requests
from statemachine.raft.messages import Append, Appended, Message, RequestVote, Vote
from statemachine.replica.consensus.fsm import Store
from transports.channel import Channel

_ANSWER_TIMEOUT = 2.0


@dataclass
class _DurableState:
    """What one voter is known to have synced to its disk."""

    instance: str | None = None
    """The ID of the voter's last instance that was admitted."""
    position: tuple[int, int] = (0, 0)
    """The voter's term, and the index of the last entry that it has acknowledged in that term."""
    committed: int = 0


class PeerInstances:
    """Admits or refuses instances of the other managers. A manager of release 0.1 has the instance None."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._durable: defaultdict[str, _DurableState] = defaultdict(_DurableState)
        self.linked: dict[Channel, tuple[str, Instance | None]] = {}
        """The voter and the instance at the other end of each open channel."""

    async def admit(self, voter: str, instance: Instance | None, position: tuple[int, int]) -> None:
        """Admit an instance of a voter and close the links to its other instances, or raise to refuse it.

        `Duplicate` is final. `Unavailable` means that two new instances compete, and neither has claimed the identity
        yet. The caller must add the new channel to `linked` before its next `await`.
        """
        name, instance_id = nodes.name_of(self._store.view, voter), instance.id if instance else None
        while True:
            if holder := identity.conflicting_holder(self._store.view, nodes.id_of(voter), instance):
                raise identity.superseded(name, holder)
            if (channel := self._channel_to_another(voter, instance_id)) is None:
                break
            await self._require_ended(name, channel, instance)
            self._require_nothing_lost(name, voter, instance, position)
            channel.link.close("a later start of that node has replaced it")
        self._require_nothing_lost(name, voter, instance, position)
        self._durable[voter].instance = instance_id

    def note(self, voter: str, message: Message) -> None:
        """Record the term and index that a Raft message proves to be on the voter's disk.

        These kinds of message are sent only after their term, and the entries that they acknowledge, have been synced.
        """
        if isinstance(message, Appended | Append | Vote | RequestVote):
            durable = self._durable[voter]
            index = message.index if isinstance(message, Appended) and message.accepted else 0
            durable.position = max(durable.position, (message.term, index))

    async def ask_progress(self, voter: str, channel: Channel) -> None:
        """Ask the leader how much of the log it has synced. Unlike a follower, it sends no acknowledgements."""
        async with asyncio.timeout(_ANSWER_TIMEOUT):
            _, committed = await requests.ask(channel, requests.Identify())
        self._durable[voter].committed = max(self._durable[voter].committed, committed)

    def close_superseded(self) -> None:
        """Close the links to instances whose identity the replicated state has given to another instance."""
        for channel, (voter, instance) in self.linked.items():
            if identity.conflicting_holder(self._store.view, nodes.id_of(voter), instance):
                channel.link.close("another copy of that node has taken its place")

    def _channel_to_another(self, voter: str, instance_id: str | None) -> Channel | None:
        for channel, (other_voter, other) in self.linked.items():
            if other_voter == voter and (other.id if other else None) != instance_id and not channel.link.closed.done():
                return channel
        return None

    async def _require_ended(self, name: str, channel: Channel, newcomer: Instance | None) -> None:
        """Raise if the instance at the other end of `channel` is still running, and should keep its place.

        A process that is frozen or cut off counts as ended. It is refused if it comes back.
        """
        voter, linked_instance = self.linked[channel]
        if newcomer and linked_instance and newcomer.in_place and linked_instance.id in newcomer.earlier:
            return
        try:
            async with asyncio.timeout(_ANSWER_TIMEOUT):
                first, _ = await requests.ask(channel, requests.Identify())
        except (OutcomeUnknown, TimeoutError):
            return
        except Invalid:  # Release 0.1 does not know the request, but it is alive.
            first = None
        if first is None:
            raise identity.already_running(name, nodes.manager_addresses(self._store.view).get(nodes.id_of(voter)))
        if newcomer and newcomer.generation > first.generation:  # The first has been replaced already.
            return
        if first.in_place and not (newcomer and newcomer.in_place):
            raise identity.already_running(name, first.address)
        raise Unavailable(f"another copy of node {name} is starting at {first.address}")

    def _require_nothing_lost(
        self, name: str, voter: str, instance: Instance | None, position: tuple[int, int]
    ) -> None:
        """Raise `Duplicate` if a new instance's log is behind what its voter is known to have synced.

        A second link of the same instance is not checked, since its handshake may be older than the first link's
        messages.
        """
        durable = self._durable[voter]
        is_new = instance is not None and instance.id != durable.instance
        if is_new and (position < durable.position or position[1] < durable.committed):
            raise identity.refusal(
                name,
                "has voted or acknowledged entries that this copy of its data directory lacks. If the original is "
                f"lost, first run `raftctl node rm {name}` on another manager",
            )

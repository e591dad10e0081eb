"""Lets only one process speak Raft for each voter, and never one that has lost what that voter had promised.

Two live copies of a voter could each vote in the same term. An older copy may vote against entries that the original
acknowledged. So a manager vets each peer's greeting before the link carries any Raft message: against the replicated
holder of the identity, against the links that it has, and against what it has itself heard from that voter.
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
class _Promises:
    """What a voter is known to have on its disk."""

    instance: str | None = None
    """The last that was admitted."""
    position: tuple[int, int] = (0, 0)
    """Its term, and the last entry that it has acknowledged in that term."""
    committed: int = 0


class PeerInstances:
    """An instance of None is a manager of release 0.1."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._promises: defaultdict[str, _Promises] = defaultdict(_Promises)
        self.linked: dict[Channel, tuple[str, Instance | None]] = {}
        """The voter and the instance at the other end of each open channel."""

    async def admit(self, voter: str, instance: Instance | None, position: tuple[int, int]) -> None:
        """Close the voter's links to other instances, or raise. The caller must add to `linked` before it next waits.

        `Duplicate` is final. `Unavailable` means that two new instances compete, and one of them has yet to claim.
        """
        name, instance_id = nodes.name_of(self._store.view, voter), instance.id if instance else None
        while True:
            if holder := identity.conflicting_holder(self._store.view, nodes.id_of(voter), instance):
                raise identity.superseded(name, holder)
            if (channel := self._channel_to_another(voter, instance_id)) is None:
                break
            await self._require_ended(name, channel, instance)
            self._require_promises(name, voter, instance, position)
            channel.link.close("a later start of that node has replaced it")
        self._require_promises(name, voter, instance, position)
        self._promises[voter].instance = instance_id

    def note(self, voter: str, message: Message) -> None:
        """These messages are sent only once their term, and the entries that they acknowledge, are synced."""
        if isinstance(message, Appended | Append | Vote | RequestVote):
            promises = self._promises[voter]
            index = message.index if isinstance(message, Appended) and message.accepted else 0
            promises.position = max(promises.position, (message.term, index))

    async def ask_progress(self, voter: str, channel: Channel) -> None:
        """A leader acknowledges nothing, so it is asked how much of the log it has synced."""
        async with asyncio.timeout(_ANSWER_TIMEOUT):
            _, committed = await requests.ask(channel, requests.Identify())
        self._promises[voter].committed = max(self._promises[voter].committed, committed)

    def close_superseded(self) -> None:
        for channel, (voter, instance) in self.linked.items():
            if identity.conflicting_holder(self._store.view, nodes.id_of(voter), instance):
                channel.link.close("another copy of that node has taken its place")

    def _channel_to_another(self, voter: str, instance_id: str | None) -> Channel | None:
        for channel, (other_voter, other) in self.linked.items():
            if other_voter == voter and (other.id if other else None) != instance_id and not channel.link.closed.done():
                return channel
        return None

    async def _require_ended(self, name: str, channel: Channel, newcomer: Instance | None) -> None:
        """A process that is frozen or cut off counts as ended. It is refused if it comes back."""
        voter, greeted = self.linked[channel]
        if newcomer and greeted and newcomer.in_place and greeted.id in newcomer.earlier:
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
        if newcomer and newcomer.generation > first.generation:  # It has been replaced, and has yet to hear of that.
            return
        if first.in_place and not (newcomer and newcomer.in_place):
            raise identity.already_running(name, first.address)
        raise Unavailable(f"another copy of node {name} is starting at {first.address}")

    def _require_promises(self, name: str, voter: str, instance: Instance | None, position: tuple[int, int]) -> None:
        """A second link of the same instance is not checked: its greeting may be older than the first's messages."""
        promises = self._promises[voter]
        is_new = instance is not None and instance.id != promises.instance
        if is_new and (position < promises.position or position[1] < promises.committed):
            raise identity.refusal(
                name,
                "has voted or acknowledged entries that this copy of its data directory lacks. If the original is "
                f"lost, first run `raftctl node rm {name}` on another manager",
            )

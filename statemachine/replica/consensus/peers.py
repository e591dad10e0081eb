"""Links to the other managers. They are known by their IDs as voters, and either side may dial.

A manager that is not known to be in place may be one of several copies that have started together. Each other manager
admits only one of them. So until the cluster has accepted it, it takes no part in Raft before it has greeted every
manager that it can reach. If one of them has admitted another copy, it gives up all of its links for a random time.
"""

import asyncio
import contextlib
from functools import partial

import msgspec

from statemachine.kernel.errors import Demoted, Denied, Duplicate, Error, Removed, Unavailable
from statemachine.model.cluster import identity, nodes
from statemachine.model.cluster.instances import Instance
from statemachine.protocol import dispatch, handshake
from statemachine.protocol.requests import cluster as requests
from statemachine.protocol.routes import routes
from statemachine.raft import messages
from statemachine.raft.engine import Engine
from statemachine.replica.config import Host, MemberConfig
from statemachine.replica.consensus.fsm import Store
from statemachine.replica.consensus.peer_instances import PeerInstances
from statemachine.runtime.backoff import Backoff
from statemachine.runtime.concurrency import Signal, race, stop
from statemachine.runtime.logs import logger
from transports import dialling, tls
from transports.address import Address
from transports.channel import Channel
from transports.link import Identity, Link

_FIRST_REDIAL, _MAX_REDIAL = 0.05, 1.0
_LINKS_PER_PEER = 2
"""Both sides may dial at once."""
_LONGEST_YIELD = 2.0
_PROGRESS_INTERVAL = 1.0

REMOVED = "this node was removed from the cluster.\nTo use this machine again, delete its data directory and join anew."
DEMOTED = "this node was demoted to a runner.\nRun `raftctl start` for it."


class Peers:
    def __init__(self, profile: MemberConfig, host: Host, store: Store) -> None:
        self.changed = Signal()
        self.refusals: dict[str, str] = {}
        """Why a manager that answers will not have a link with this one, by its name."""
        self._profile, self._host, self._store = profile, host, store
        self._channels: dict[str, list[Channel]] = {}
        self._told: Removed | Demoted | Duplicate | None = None
        self._instances = PeerInstances(store)
        self._ungreeted: set[str] = set()
        """The managers that a copy must try to greet before it takes part in Raft."""
        self._yield_until = 0.0

    def wire(self, engine: Engine, handler: dispatch.Handler) -> None:
        """Say who takes the peers' Raft messages, and who their requests. Both need this object first."""
        self._engine, self._handler = engine, handler

    def channel(self, voter: str | None) -> Channel | None:
        channels = self._channels.get(voter or "")
        return channels[-1] if channels else None

    def channel_to(self, node_id: str) -> Channel | None:
        """As `channel`, by the node's own ID."""
        return self.channel(next((voter for voter in self._channels if nodes.id_of(voter) == node_id), None))

    def channels(self) -> list[Channel]:
        return [channels[-1] for channels in self._channels.values()]

    def send(self, voter: str, message: messages.Message) -> None:
        if (channel := self.channel(voter)) and not self._ungreeted:
            channel.notify(message)

    def position(self) -> tuple[int, int]:
        return self._engine.term, self._engine.log_end[1]

    def abandon_requests(self, voter: str | None, reason: str) -> None:
        for channel in self._channels.get(voter or "", ()):
            channel.abandon_requests(reason)

    def authenticate(self, peer: Identity | None, incarnation: str | None) -> str:
        """The ID of a peer that may speak Raft. One that the state does not know yet may: the state can be behind."""
        view = self._store.view
        if peer is None or peer.role != nodes.MANAGER or nodes.id_of(peer.name) == self._profile.id:
            raise Denied("only another manager may speak Raft")
        if incarnation != self._profile.incarnation:
            raise Denied(
                "it is in another incarnation of the cluster. After a restore or recovery, old managers must join anew"
            )
        if dismissal := self._dismissal(peer.name):
            raise dismissal
        if (node := view.get(nodes.nodes, nodes.id_of(peer.name))) and node.key != peer.key:
            raise Denied(f"the key is not that of node {node.name}")
        return peer.name

    async def admit(self, link: Link, hello: handshake.Hello) -> None:
        """Raise unless the manager that has dialled may speak Raft. The caller then calls `serve` without waiting."""
        voter = self.authenticate(link.peer, hello.incarnation)
        link.is_admitted = True
        if self._yield_until > asyncio.get_running_loop().time():
            raise Denied("it is waiting to see whether another copy of it takes its place")
        await self._instances.admit(voter, hello.instance, hello.position)

    async def serve(self, voter: str, link: Link, instance: Instance | None) -> None:
        """Carry a vetted peer's traffic until the link closes."""
        channel = Channel(link)
        channels = self._channels.setdefault(voter, [])
        channels.append(channel)
        self._instances.linked[channel] = voter, instance
        for old in channels[:-_LINKS_PER_PEER]:
            old.link.close("replaced by a newer link")
        if len(channels) == 1:
            logger.info("connected to a manager", node=nodes.name_of(self._store.view, voter))
            self._engine.connected(voter)
        self.changed.fire()

        def deliver(body: msgspec.Raw) -> None:
            if (message := messages.decode(body)) is not None and not self._ungreeted:
                self._instances.note(voter, message)
                self._engine.receive(voter, message)

        try:
            reason = await channel.run(partial(dispatch.answer, self._answer), deliver)
            if len(channels) == 1:
                logger.info("lost a manager", node=nodes.name_of(self._store.view, voter), reason=reason)
        finally:
            channels.remove(channel)
            del self._instances.linked[channel]
            if not channels:
                del self._channels[voter]
                self._engine.disconnected(voter)
            self.changed.fire()

    async def call_back(self, manager: str, address: Address) -> None:
        """A leader calls only on runners. So this node was demoted, and may know of no manager that could say so."""
        try:
            async with asyncio.timeout(dialling.TIMEOUT):
                with contextlib.closing(await self._dial_at(nodes.id_of(manager), address)) as link:
                    await handshake.greet(link, self._hello())
        except (Removed, Demoted, Duplicate) as dismissal:
            self._told = dismissal
            self.changed.fire()
        except (OSError, Error) as error:
            logger.info("cannot call a manager back", address=str(address), cause=tls.why_unreachable(error))

    async def run(self) -> None:
        """Keep a link to every manager. Raises `Removed`, `Demoted` or `Duplicate` once this node knows that it is."""
        diallers: dict[str, asyncio.Task[None]] = {}  # A TaskGroup would stop them in an order that no seed fixes.
        try:
            await race(self._follow_managers(diallers), self._await_failure(diallers), self._follow_leaders_disk())
        finally:
            await stop(*diallers.values())

    async def _answer(self, request: requests.AnyRequest) -> object:
        if isinstance(request, requests.Identify):
            return self._profile.instance(), self._engine.synced_commit
        return await self._handler(request)

    def _hello(self) -> handshake.Hello:
        profile = self._profile
        return handshake.Hello(incarnation=profile.incarnation, instance=profile.instance(), position=self.position())

    def _may_be_a_copy(self) -> bool:
        instance = self._profile.instance()
        return instance is not None and not instance.in_place

    async def _follow_leaders_disk(self) -> None:
        while True:
            await self._store.reach(self._store.index + 1)
            await asyncio.sleep(_PROGRESS_INTERVAL)
            if (leader := self._engine.leader) and (channel := self.channel(leader)):
                with contextlib.suppress(Error, TimeoutError):
                    await self._instances.ask_progress(leader, channel)

    async def _follow_managers(self, diallers: "dict[str, asyncio.Task[None]]") -> None:
        async for _ in self._store.feed.changes(nodes.nodes, nodes.removed, identity.holders):
            book = self._address_book()
            if dismissal := self._dismissal(self._profile.voter):
                raise dismissal
            if holder := identity.conflicting_holder(self._store.view, self._profile.id, self._profile.instance()):
                raise identity.superseded(self._profile.name, holder)
            self._instances.close_superseded()
            for node_id in self._ungreeted - book.keys():
                self._note_greeted(node_id)
            for node_id in sorted(book.keys() - diallers.keys()):
                if self._may_be_a_copy() and self.channel_to(node_id) is None:
                    self._ungreeted.add(node_id)
                diallers[node_id] = asyncio.create_task(self._keep_dialling(node_id))
                diallers[node_id].add_done_callback(lambda _: self.changed.fire())
            for voter in list(filter(self._dismissal, self._channels)):
                for channel in self._channels[voter]:
                    channel.link.close("the node is no longer a manager")
            await stop(*(diallers.pop(node_id) for node_id in sorted(diallers.keys() - book.keys())))

    async def _await_failure(self, diallers: "dict[str, asyncio.Task[None]]") -> None:
        await self.changed.until(lambda: self._told or any(dialler.done() for dialler in diallers.values()))
        if self._told:
            raise self._told
        next(dialler for dialler in diallers.values() if dialler.done()).result()

    def _dismissal(self, voter: str) -> Removed | Demoted | None:
        if self._store.view.get(nodes.removed, nodes.id_of(voter)):
            return Removed(REMOVED)
        return Demoted(DEMOTED) if nodes.is_outdated(self._store.view, voter) else None

    def _address_book(self) -> dict[str, Address]:
        known = nodes.manager_addresses(self._store.view)
        book = known if self._profile.id in known else {**known, **self._profile.managers}
        return {node_id: address for node_id, address in book.items() if node_id != self._profile.id}

    async def _keep_dialling(self, node_id: str) -> None:
        loop, backoff, last_error = asyncio.get_running_loop(), Backoff(2 * _FIRST_REDIAL, _MAX_REDIAL), ""
        while True:
            await self.changed.until(lambda: self.channel_to(node_id) is None or node_id in self._ungreeted)
            while (rest := self._yield_until - loop.time()) > 0:
                await asyncio.sleep(rest)
            name = nodes.name_of(self._store.view, node_id)
            try:
                voter, link, instance = await self._dial(node_id)
            except (Removed, Demoted, Duplicate):
                raise
            except (OSError, Error) as error:
                if last_error != (last_error := tls.why_unreachable(error)):
                    logger.warning("cannot reach a manager", node=name, cause=last_error)
                self.refusals[name] = last_error if isinstance(error, Denied | handshake.Busy) else ""
                pause = next(backoff)
                if isinstance(error, handshake.Busy) and self._may_be_a_copy():
                    self._yield_to_another_copy()
                elif self._yield_until <= loop.time():
                    self._note_greeted(node_id)
            else:
                self.refusals[name] = ""
                self._note_greeted(node_id)
                await self.serve(voter, link, instance)
                backoff.reset()
                pause, last_error = _FIRST_REDIAL, ""
            await asyncio.sleep(pause * self._host.random.uniform(0.5, 1))

    def _note_greeted(self, node_id: str) -> None:
        if node_id in self._ungreeted:
            self._ungreeted.remove(node_id)
            for voter in () if self._ungreeted else self._channels:
                self._engine.connected(voter)  # What it has sent so far was dropped, so it starts afresh.

    def _yield_to_another_copy(self) -> None:
        self._yield_until = asyncio.get_running_loop().time() + self._host.random.uniform(0, _LONGEST_YIELD)
        self._ungreeted = set(self._address_book())
        for channel in self._instances.linked:
            channel.link.close("another copy of this node is starting")

    async def _dial(self, node_id: str) -> tuple[str, Link, Instance | None]:
        if (address := self._address_book().get(node_id)) is None:
            raise Denied("it is no longer a manager")
        candidates = routes(node_id, address, self._profile.dialled)
        _, link = await dialling.first_to_answer(candidates, partial(self._dial_at, node_id))
        welcome = await handshake.greet(link, self._hello())
        assert link.peer is not None
        with contextlib.ExitStack() as refused:
            refused.callback(link.close)
            try:
                await self._instances.admit(link.peer.name, welcome.instance, welcome.position)
            except (Duplicate, Unavailable) as error:  # It hears of that when it dials this node.
                raise Denied(str(error).partition("\n")[0]) from None
            if self._yield_until > asyncio.get_running_loop().time():
                raise Unavailable("another copy of this node is starting")
            refused.pop_all()
        return link.peer.name, link, welcome.instance

    async def _dial_at(self, node_id: str, address: Address) -> Link:
        link = await self._host.dial(address)
        try:
            if link.peer is None or nodes.id_of(link.peer.name) != node_id:
                raise Denied(f"another node is at {address}. If it replaces this one, run `raftctl node rm`.")
            if link.peer.role == nodes.RUNNER:
                raise Denied("it is a runner: it has just been demoted, or has yet to take up its promotion")
            self.authenticate(link.peer, self._profile.incarnation)
        except Error as error:
            link.close()
            raise Denied(str(error)) from None
        return link

"""A cluster of real members, on simulated loops, disks and links."""

import contextlib
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, Self, TypeVar

from statemachine.client.api.session_renewer import SessionRenewer
from statemachine.client.cluster import AsyncCluster
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import Connection, dial_and_greet
from statemachine.kernel.app import App
from statemachine.kernel.transaction import SECOND, Transaction
from statemachine.model import builtin
from statemachine.model.cluster import join, nodes, restore
from statemachine.model.cluster.record import StoredAuthority
from statemachine.model.disks.leases import LeaseGrant
from statemachine.node import bootstrap
from statemachine.protocol import handshake
from statemachine.protocol.join_code import secret_hash
from statemachine.protocol.requests import cluster as requests
from statemachine.protocol.requests.admission import JoinByCode, Subject
from statemachine.protocol.rpc import refuse_unread
from statemachine.raft.settings import Settings
from statemachine.replica.consensus.fsm import Store
from statemachine.replica.member import Member
from statemachine.runtime.concurrency import running
from statemachine.testing.simulator.disk import SimulatedDisk, SimulatedStorage
from statemachine.testing.simulator.network import Attend, NetworkPort, SimulatedNetwork
from statemachine.testing.simulator.node import SimulatedNode
from statemachine.testing.simulator.world import Loop, World
from statemachine.version import VERSION
from transports.address import Address
from transports.channel import Channel
from transports.link import Link

T = TypeVar("T")


class SimulatedCluster:
    """One seed gives one run, exactly. Close it when done.

    With `attending`, nodes register, keep their sessions and run tasks, as daemons do. Only `with_disks` do they
    also see to volumes and leases, which costs each of them two more watches.
    """

    def __init__(
        self,
        seed: int = 0,
        *,
        apps: Iterable[App] = (),
        settings: Settings | None = None,
        attending: bool = False,
        with_disks: bool = False,
    ) -> None:
        self.attending, self.with_disks = attending, with_disks
        self.retired_disks: dict[str, SimulatedDisk] = {}
        """What each demoted manager had stored, by its ID as a voter."""
        self.random = Random(seed)
        self.apps, self.settings = tuple(apps), settings or Settings()
        self.world = World()
        self.counts: Counter[str] = Counter()
        """How often each kind of fault, or other event of note, really happened."""
        self.network = SimulatedNetwork(self.world, seed, self.counts)
        self.nodes: dict[str, SimulatedNode] = {}
        self.observers: list[Callable[[SimulatedNode, Member], None]] = []
        """Told of each member before it runs."""
        self.mount_observers: list[Callable[[SimulatedNode, LeaseGrant], None]] = []
        """Told of each task with disks as its payload starts."""
        self.clients = Loop(self.world)
        self._named = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for node in self.nodes.values():
            node.crash()
        self.clients.kill()
        self.world.errors.clear()
        self.world.run(0.001)

    def form(self, managers: int, node_ttl: int = 10) -> Self:
        """Bootstrap and join as an operator would, and return once all of them vote."""
        founder = self._new_node()
        store = Store(builtin.combined_with(self.apps))
        record = nodes.Node(founder.name, founder.name, founder.name, founder.profile.address)
        restore.bootstrap(
            Transaction(store.state, founder.wall_clock()), record, node_ttl * SECOND, StoredAuthority(b"", b"")
        )
        self.complete(bootstrap.seed(SimulatedStorage(founder.disk), founder.name, store))
        self.nodes[founder.name] = founder
        founder.start()
        for _ in range(managers - 1):
            self.complete(self.join(founder))
        self.await_(lambda: all(n.member and len(n.member.engine.voters) == managers for n in self.nodes.values()))
        self.await_(lambda: (leader := self.leader()) and leader.member and leader.member.engine.voters_settled)
        self.await_(lambda: all(n.member and n.member.vocabulary.declared.is_set() for n in self.nodes.values()))
        return self

    def complete(self, work: Coroutine[Any, Any, T], timeout: float = 60) -> T:
        """Run the world until a client's work is done."""
        return self.clients.complete(work, timeout)

    def await_(self, condition: Callable[[], object], timeout: float = 30) -> None:
        if not self.world.run(timeout, condition):
            raise TimeoutError(f"the condition did not hold within {timeout} simulated seconds")

    def leader(self) -> SimulatedNode | None:
        """The leader of the latest term, if there is one."""
        leading = [(node.member.engine.term, name) for name, node in self.nodes.items() if node.member and node.leads]
        return self.nodes[max(leading)[1]] if leading else None

    def disk_of(self, voter: str) -> SimulatedDisk:
        return self.retired_disks.get(voter) or self.nodes[nodes.id_of(voter)].disk

    def managers(self) -> list[SimulatedNode]:
        return [node for node in self.nodes.values() if node.role == nodes.MANAGER]

    def caller(self, gateway: SimulatedNode | None = None, *, timeout: float = 10, host: str = "client") -> Caller:
        """A client of one gateway or, with none, of any that it picks at each dial."""
        port, random = NetworkPort(host, self.clients), Random(self.random.random())

        async def dial() -> Link:
            node = gateway or random.choice(self.managers())
            return await self.network.dial(port, node.name, partial(self._listener, node.name, local=True))

        return Caller(
            lambda: Connection(partial(dial_and_greet, dial), roaming=gateway is None),
            timeout,
            lambda: random.randbytes(8).hex(),
        )

    def client(self, gateway: SimulatedNode | None = None, *, timeout: float = 10) -> AsyncCluster:
        caller = self.caller(gateway, timeout=timeout)
        return AsyncCluster(caller, SessionRenewer(caller, self.clients.time))

    async def join(self, peer: SimulatedNode, timeout: float = 10, role: str = nodes.MANAGER) -> SimulatedNode:
        """Enrol a new node through `peer`, and start it."""
        node, secret = self._new_node(), self.random.randbytes(16)
        caller = self.caller(peer, timeout=timeout)
        try:
            await caller.call(join.invite, secret_hash(secret), role, 3600 * SECOND, 1)
        finally:
            await caller.close()
        join_request = join.JoinRequest(node.name, node.name, node.profile.address, node.name)
        with contextlib.closing(await self.dial(NetworkPort(node.name, self.clients), peer.profile.address)) as link:
            await handshake.greet(link, handshake.Hello())
            channel = Channel(link)
            async with running(channel.run(refuse_unread)):
                subject, apps = Subject(b"", (node.name,)), tuple(app.name for app in self.apps)
                admission = await requests.ask(channel, JoinByCode(secret, join_request, subject, apps, VERSION))
        node.profile = replace(node.profile, incarnation=admission.incarnation, managers=admission.managers)
        node.role, self.nodes[node.name] = admission.role, node
        node.start()
        return node

    async def dial(self, source: NetworkPort, address: Address) -> Link:
        def listener() -> tuple[NetworkPort, Attend] | None:
            node = self.nodes.get(address.host)
            has_moved = node is not None and node.profile.address.port != address.port
            return None if has_moved else self._listener(address.host, local=False)

        return await self.network.dial(source, address.host, listener)

    def _listener(self, name: str, *, local: bool) -> tuple[NetworkPort, Attend] | None:
        node = self.nodes.get(name)
        if node is None:  # It is joining.
            return NetworkPort(name, self.clients), _wait_for_close
        if node.member is None:
            return (node.port, node.serve_as_runner) if node.gateway_link and not local else None
        return node.port, node.member.gateway.serve_local if local else node.member.gateway.serve_remote

    def _new_node(self) -> SimulatedNode:
        self._named += 1
        return SimulatedNode(self, f"n{self._named}")


async def _wait_for_close(link: Link) -> None:
    await link.wait_closed()

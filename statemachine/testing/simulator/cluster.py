"""A cluster of real replicas on simulated loops, disks and links, with the means to form it and to call it."""

import contextlib
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, Self, TypeVar

from statemachine.client.api.sessions import SessionRenewer
from statemachine.client.cluster import AsyncCluster
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import Connection, dial_and_greet
from statemachine.kernel import SECOND, Transaction, View
from statemachine.model import builtin
from statemachine.model.cluster import join, nodes, restore
from statemachine.model.cluster.record import StoredAuthority
from statemachine.node import bootstrap
from statemachine.protocol import handshake
from statemachine.protocol.join_code import secret_hash
from statemachine.protocol.requests import cluster as requests
from statemachine.protocol.requests.admission import JoinByCode, Subject
from statemachine.protocol.rpc import client_channel
from statemachine.replica.consensus.fsm import Store
from statemachine.testing.simulator.disk import SimulatedDisk, SimulatedStorage
from statemachine.testing.simulator.network import NetworkPort
from statemachine.testing.simulator.node import Environment, SimulatedNode
from statemachine.version import VERSION
from transports.link import Link

T = TypeVar("T")


class SimulatedCluster(Environment):
    """A simulated cluster, as a test sees it. The same seed always gives exactly the same run. Close it when done."""

    _nodes_created = 0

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
        """Bootstrap one manager and join the others as an operator would. Return once all of them are voters."""
        founder = self._new_node()
        store = Store(builtin.combined_with(self.apps))
        record = nodes.Node(founder.name, founder.name, founder.name, founder.config.address)
        tx = Transaction(store.state, founder.wall_clock())
        restore.bootstrap(tx, record, node_ttl * SECOND, StoredAuthority(b"", b""))
        self.complete(bootstrap.seed(SimulatedStorage(founder.disk), founder.name, store))
        self.nodes[founder.name] = founder
        founder.start()
        for _ in range(managers - 1):
            self.complete(self.join(founder))
        self.await_(lambda: all(n.member and len(n.member.engine.voters) == managers for n in self.nodes.values()))
        self.await_(lambda: (leader := self.leader()) and leader.member and leader.member.engine.voters_settled)
        self.await_(lambda: all(n.member and n.member.version_gate.declared.is_set() for n in self.nodes.values()))
        return self

    def complete(self, work: Coroutine[Any, Any, T], timeout: float = 60) -> T:
        """Run `work` as a client, advance the simulation until it is done, and return its result."""
        return self.clients.complete(work, timeout)

    def await_(self, condition: Callable[[], object], timeout: float = 30) -> None:
        """Advance the simulation until `condition` holds. Raises `TimeoutError` after `timeout` simulated seconds."""
        if not self.world.run(timeout, condition):
            raise TimeoutError(f"the condition did not hold within {timeout} simulated seconds")

    def leader(self) -> SimulatedNode | None:
        """Return the node that leads in the highest term, or None if no node leads."""
        leading = [(node.member.engine.term, name) for name, node in self.nodes.items() if node.member and node.leads]
        return self.nodes[max(leading)[1]] if leading else None

    def leader_view(self) -> View | None:
        """Return the current leader's view of the replicated state, or None if no node leads."""
        leader = self.leader()
        return leader.member.store.view if leader and leader.member else None

    def disk_of(self, voter: str) -> SimulatedDisk:
        """Return the disk that holds this voter's log, even if the voter has since been demoted."""
        return self.retired_disks.get(voter) or self.nodes[nodes.id_of(voter)].disk

    def managers(self) -> list[SimulatedNode]:
        return [node for node in self.nodes.values() if node.role == nodes.MANAGER]

    def caller(self, gateway: SimulatedNode | None = None, *, timeout: float = 10, host: str = "client") -> Caller:
        """Return an RPC client that connects to `gateway`, or to a random manager each time if none is given."""
        port, random = NetworkPort(host, self.clients), Random(self.random.random())

        async def open_link(name: str) -> Link:
            return await dial_and_greet(
                partial(self.network.dial, port, name, partial(self._listener, name, local=True))
            )

        def connect() -> Connection:
            if gateway:
                return Connection(partial(open_link, gateway.name))
            return Connection(
                lambda: open_link(random.choice(self.managers()).name),
                roaming=True,
                dial_leader=lambda leader, _: open_link(leader),
            )

        return Caller(connect, timeout, lambda: random.randbytes(8).hex())

    def client(self, gateway: SimulatedNode | None = None, *, timeout: float = 10) -> AsyncCluster:
        """Return a public client that connects to `gateway`, or to a random manager each time if none is given."""
        caller = self.caller(gateway, timeout=timeout)
        return AsyncCluster(caller, SessionRenewer(caller, self.clients.time))

    async def join(self, peer: SimulatedNode, timeout: float = 10, role: str = nodes.MANAGER) -> SimulatedNode:
        """Join a new node to the cluster through `peer`, and start it."""
        node, secret = self._new_node(), self.random.randbytes(16)
        caller = self.caller(peer, timeout=timeout)
        try:
            await caller.call(join.invite, secret_hash(secret), role, 3600 * SECOND, 1)
        finally:
            await caller.close()
        join_request = join.JoinRequest(node.name, node.name, node.config.address, node.name)
        with contextlib.closing(await self.dial(NetworkPort(node.name, self.clients), peer.config.address)) as link:
            await handshake.greet(link, handshake.Hello())
            async with client_channel(link) as channel:
                subject, apps = Subject(b"", (node.name,)), tuple(app.name for app in self.apps)
                admission = await requests.ask(channel, JoinByCode(secret, join_request, subject, apps, VERSION))
        node.config = replace(node.config, incarnation=admission.incarnation, managers=admission.managers)
        node.role, self.nodes[node.name] = admission.role, node
        node.start()
        return node

    def _new_node(self) -> SimulatedNode:
        self._nodes_created += 1
        return SimulatedNode(self, f"n{self._nodes_created}")

"""A simulated machine, with the real code of a manager or a runner on it."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any

from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import Connection, dial_and_greet
from statemachine.kernel.errors import Demoted, Halted, Unavailable
from statemachine.model.cluster import nodes
from statemachine.model.cluster.heartbeats import NodeDescription
from statemachine.model.cluster.instances import Instance
from statemachine.model.disks.leases import LeaseGrant
from statemachine.model.resources import Resources
from statemachine.node.gateway_link import GatewayLink
from statemachine.node.heartbeat import SHUTDOWN_TIMEOUT, Heartbeat, IdentityClaim
from statemachine.protocol import handshake
from statemachine.protocol.requests.cluster import NodeAssignment
from statemachine.replica.config import Host, MemberConfig
from statemachine.replica.member import Member
from statemachine.runtime.concurrency import Signal, race
from statemachine.testing.simulator.disk import SimulatedDisk, SimulatedStorage
from statemachine.testing.simulator.mounts import SimulatedMounts
from statemachine.testing.simulator.network import NetworkPort
from statemachine.testing.simulator.runner import SimulatedRunner, StateStore
from statemachine.testing.simulator.world import Loop
from transports.address import DEFAULT_PORT, Address
from transports.link import Identity, Link

if TYPE_CHECKING:
    from statemachine.testing.simulator.cluster import SimulatedCluster

_EPOCH = 1_800_000_000.0
_CAPACITY = Resources(2000, 2**30)


class SimulatedNode:
    """Its name is also its host name, its ID and its key."""

    def __init__(self, cluster: SimulatedCluster, name: str) -> None:
        self.cluster, self.name = cluster, name
        self.disk = SimulatedDisk()
        self.ledger: StateStore = {}
        self.volumes: set[str] = set()
        self.profile = MemberConfig(
            name, name, name, Address(name, DEFAULT_PORT), "first", b"", instance=lambda: self.instance
        )
        self.instance = Instance(name, self.profile.address, in_place=True)
        self._starts = 0
        self.role = nodes.MANAGER
        self.apps = cluster.apps
        self.wall_offset = 0.0
        self.member: Member | None = None
        """None while the node is down, still loading, or a runner."""
        self.gateway_link: GatewayLink | None = None
        self.halted: Halted | None = None
        self.is_up = self.is_stopping = False

    def __repr__(self) -> str:
        return f"<node {self.name}>"

    @property
    def leads(self) -> bool:
        return self.member is not None and self.member.engine.leading

    def start(self) -> None:
        """Every other restart of a node that attends counts as a reboot, which it cannot tell from being copied."""
        self._starts += 1
        last, has_rebooted = self.instance, self.cluster.attending and self._starts % 2 == 0
        in_place = last.in_place and not has_rebooted
        instance_id = f"{self.profile.address}/{self._starts}"
        self.instance = Instance(instance_id, self.profile.address, (*last.earlier, last.id), last.generation, in_place)
        self.loop = Loop(self.cluster.world, offset=self.cluster.random.uniform(1, 1e5))
        self.port = NetworkPort(self.name, self.loop)
        self.storage = SimulatedStorage(self.disk)
        self.is_up, self.is_stopping, self.halted = True, False, None
        self._random, self._promoted, self._told = Random(self.cluster.random.random()), Signal(), Signal()
        self.loop.create_task(self._run()).add_done_callback(self._ended)

    def stop(self) -> None:
        """Begin what `raftctl stop` does. It is for a cluster whose nodes attend."""
        self.is_stopping = True
        self._told.fire()

    def crash(self, *, silently: bool = False) -> None:
        """Cut the power. It is safe to call from within the node, as in the middle of a save."""
        if self.is_up:
            self.is_up, self.member, self.gateway_link, self.storage.powered = False, None, None, False
            self.cluster.network.unplug(self.port, silently=silently)
            self.cluster.world.loop.call_soon(self.loop.kill)

    def wall_clock(self) -> float:
        return _EPOCH + self.cluster.world.now + self.wall_offset

    async def serve_as_runner(self, link: Link) -> None:
        async def welcome(_: handshake.Hello) -> handshake.Welcome:
            return handshake.Welcome(b"", instance=self.instance)

        hello = await handshake.receive(link, welcome)
        if hello and hello.callback and link.peer and self.gateway_link:
            self.gateway_link.learn(nodes.id_of(link.peer.name), hello.callback)

    async def _run(self) -> None:
        await (race(self._hold_roles(), self._attend()) if self.cluster.attending else self._hold_roles())

    async def _hold_roles(self) -> None:
        while self.storage.powered:
            self.port.identity = Identity(
                self.profile.voter if self.role == nodes.MANAGER else self.name, self.role, self.name
            )
            try:
                await (self._manage() if self.role == nodes.MANAGER else self._run_tasks_only())
            except Demoted:
                if self.storage.powered:
                    self.role, self.profile = nodes.RUNNER, replace(self.profile, tenure=self.profile.tenure + 1)
                    self.cluster.retired_disks[self.port.identity.name], self.disk = self.disk, SimulatedDisk()
                    self.storage = SimulatedStorage(self.disk)
            self.member = self.gateway_link = None
            for link in list(self.port.links):
                link.close()

    async def _manage(self) -> None:
        cluster, dial = self.cluster, partial(self.cluster.dial, self.port)
        host = Host(self.storage, dial, dial, self.wall_clock, self._random, cluster.settings, lambda *_: b"")
        member = Member(self.profile, host, self.apps)
        await member.engine.restore()
        if self.storage.powered:
            self.member = member
            for observe in cluster.observers:
                observe(self, member)
            await asyncio.sleep(0)  # Observers' tasks get to start first.
            await member.run()

    async def _run_tasks_only(self) -> None:
        profile, dial = self.profile, partial(self.cluster.dial, self.port)
        self.gateway_link = GatewayLink(
            self.name, profile.incarnation, profile.managers, {}, dial, self._random, profile.instance
        )
        await race(self.gateway_link.run(), self._promoted.wait())

    async def _attend(self) -> None:
        caller = Caller(partial(Connection, self._open_link))
        description = NodeDescription(self.profile.address, "simulated", _CAPACITY)
        claimant = IdentityClaim(lambda: self.instance, self._accept)
        heartbeater = Heartbeat(caller, description, self._follow, self._give_up_gateway, claimant)
        mount_manager = SimulatedMounts(caller, self.name, self.volumes, self.cluster.world.loop, self._note_mount)
        runner = SimulatedRunner(
            caller, self.name, self.ledger, self._random, mount_manager if self.cluster.with_disks else None
        )
        await race(heartbeater.run(), runner.run(), self._await_stop())
        await heartbeater.announce_stop()
        if self.member:
            await self.member.prepare_shutdown(SHUTDOWN_TIMEOUT)

    async def _accept(self, generation: int | None) -> None:
        if self.storage.powered:
            self.instance = self.instance.accepted(generation)

    def _note_mount(self, holding: LeaseGrant) -> None:
        for observe in self.cluster.mount_observers:
            observe(self, holding)

    async def _await_stop(self) -> None:
        await self._told.until(lambda: self.is_stopping)

    async def _open_link(self) -> Link:
        if self.member:
            return await dial_and_greet(self.member.gateway.dial_in_memory, self.name)
        if self.gateway_link:
            return await self.gateway_link.open_link()
        raise Unavailable(f"{self.name} is loading")

    async def _follow(self, node_assignment: NodeAssignment) -> None:
        self.profile = replace(self.profile, managers=node_assignment.managers)
        if self.gateway_link:
            self.gateway_link.follow(node_assignment)
            if self.role == nodes.RUNNER and node_assignment.promotes(self.profile.tenure):
                self.role, self.profile = nodes.MANAGER, replace(self.profile, tenure=node_assignment.tenure)
                self._promoted.fire()

    def _give_up_gateway(self, silent_since: float) -> None:
        if self.gateway_link:
            self.gateway_link.give_up(silent_since)

    def _ended(self, task: Any) -> None:
        if task.cancelled() or task.get_loop() is not self.loop or not self.is_up:
            return
        if isinstance(error := task.exception(), Halted):
            self.halted = error
        elif error:
            self.cluster.world.errors.append(error)
        self.crash()

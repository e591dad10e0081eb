"""A simulated machine, with the real code of a manager or a runner on it."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any

from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import Connection, welcomed
from statemachine.kernel.errors import Demoted, Halted, Unavailable
from statemachine.model.cluster import nodes
from statemachine.model.cluster.heartbeats import Offer
from statemachine.model.cluster.instances import Instance
from statemachine.model.disks.leases import Holding
from statemachine.model.resources import Resources
from statemachine.node.gateway_link import Uplink
from statemachine.node.heartbeat import GOODBYE, Claimant, Presence
from statemachine.protocol import handshake
from statemachine.protocol.requests.cluster import Posting
from statemachine.replica.config import Host, Profile
from statemachine.replica.member import Member
from statemachine.runtime.concurrency import Signal, race
from statemachine.testing.simulator.disk import Disk, SimulatedStorage
from statemachine.testing.simulator.mounts import Tenancy
from statemachine.testing.simulator.network import Port
from statemachine.testing.simulator.runner import Ledger, Runner
from statemachine.testing.simulator.world import Loop
from transports.address import DEFAULT_PORT, Address
from transports.link import Identity, Link

if TYPE_CHECKING:
    from statemachine.testing.simulator.cluster import SimulatedCluster

_EPOCH = 1_800_000_000.0
_CAPACITY = Resources(2000, 2**30)


class Node:
    """Its name is also its host name, its ID and its key."""

    def __init__(self, cluster: SimulatedCluster, name: str) -> None:
        self.cluster, self.name = cluster, name
        self.disk = Disk()
        self.ledger: Ledger = {}
        self.volumes: set[str] = set()
        self.profile = Profile(
            name, name, name, Address(name, DEFAULT_PORT), "first", b"", instance=lambda: self.instance
        )
        self.instance = Instance(name, self.profile.address, in_place=True)
        self._starts = 0
        self.role = nodes.MANAGER
        self.apps = cluster.apps
        self.wall_offset = 0.0
        self.member: Member | None = None
        """None while the node is down, still loading, or a runner."""
        self.uplink: Uplink | None = None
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
        self.port = Port(self.name, self.loop)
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
            self.is_up, self.member, self.uplink, self.storage.powered = False, None, None, False
            self.cluster.network.unplug(self.port, silently=silently)
            self.cluster.world.loop.call_soon(self.loop.kill)

    def wall_clock(self) -> float:
        return _EPOCH + self.cluster.world.now + self.wall_offset

    async def attend_as_runner(self, link: Link) -> None:
        async def welcome(_: handshake.Hello) -> handshake.Welcome:
            return handshake.Welcome(b"", instance=self.instance)

        hello = await handshake.receive(link, welcome)
        if hello and hello.callback and link.peer and self.uplink:
            self.uplink.learn(nodes.id_of(link.peer.name), hello.callback)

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
                    self.cluster.retired_disks[self.port.identity.name], self.disk = self.disk, Disk()
                    self.storage = SimulatedStorage(self.disk)
            self.member = self.uplink = None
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
        self.uplink = Uplink(self.name, profile.incarnation, profile.managers, {}, dial, self._random, profile.instance)
        await race(self.uplink.run(), self._promoted.wait())

    async def _attend(self) -> None:
        caller = Caller(partial(Connection, self._open_link))
        offer = Offer(self.profile.address, "simulated", _CAPACITY)
        claimant = Claimant(lambda: self.instance, self._accept)
        presence = Presence(caller, offer, self._follow, self._give_up_gateway, claimant)
        tenancy = Tenancy(caller, self.name, self.volumes, self.cluster.world.loop, self._note_mount)
        runner = Runner(caller, self.name, self.ledger, self._random, tenancy if self.cluster.with_disks else None)
        await race(presence.run(), runner.run(), self._await_stop())
        await presence.announce_stop()
        if self.member:
            await self.member.step_aside(GOODBYE)

    async def _accept(self, generation: int | None) -> None:
        if self.storage.powered:
            self.instance = self.instance.accepted(generation)

    def _note_mount(self, holding: Holding) -> None:
        for observe in self.cluster.mount_observers:
            observe(self, holding)

    async def _await_stop(self) -> None:
        await self._told.until(lambda: self.is_stopping)

    async def _open_link(self) -> Link:
        if self.member:
            return await welcomed(self.member.gateway.dial_in_memory, self.name)
        if self.uplink:
            return await self.uplink.open_link()
        raise Unavailable(f"{self.name} is loading")

    async def _follow(self, posting: Posting) -> None:
        self.profile = replace(self.profile, managers=posting.managers)
        if self.uplink:
            self.uplink.follow(posting)
            if self.role == nodes.RUNNER and posting.promotes(self.profile.tenure):
                self.role, self.profile = nodes.MANAGER, replace(self.profile, tenure=posting.tenure)
                self._promoted.fire()

    def _give_up_gateway(self, silent_since: float) -> None:
        if self.uplink:
            self.uplink.give_up(silent_since)

    def _ended(self, task: Any) -> None:
        if task.cancelled() or task.get_loop() is not self.loop or not self.is_up:
            return
        if isinstance(error := task.exception(), Halted):
            self.halted = error
        elif error:
            self.cluster.world.errors.append(error)
        self.crash()

"""The runners that this gateway serves, its own among them, and what they ask on their nodes' behalf."""

import asyncio
import contextlib
from collections.abc import Iterator
from functools import partial

from statemachine.kernel.app import App
from statemachine.kernel.errors import Conflict, OutcomeUnknown, Unavailable
from statemachine.kernel.transaction import SECOND, TableChange
from statemachine.model.cluster import disk_space, drains, gateways, heartbeats, identity, nodes, upgrades
from statemachine.model.cluster.instances import Instance
from statemachine.model.containers import registries, subnets
from statemachine.model.disks import leases, provisioning
from statemachine.model.jobs import reconciler, secrets
from statemachine.protocol.requests import cluster as r
from statemachine.replica.api import registry_tokens
from statemachine.replica.config import MemberConfig
from statemachine.replica.consensus.fsm import Store
from statemachine.replica.consensus.peers import Peers
from statemachine.replica.consensus.router import Router
from statemachine.replica.dispatcher.batcher import Batcher
from statemachine.replica.dispatcher.probe import Prober
from statemachine.runtime.concurrency import Signal
from statemachine.runtime.logs import logger
from transports.address import Address
from transports.channel import Channel

_ASSIGN_ATTEMPTS, _ASSIGN_RETRY_DELAY = 6, 0.1


class Dispatcher:
    def __init__(
        self, profile: MemberConfig, store: Store, router: Router, batcher: Batcher, prober: Prober, peers: Peers
    ) -> None:
        self._peers = peers
        self._profile, self._store, self._router, self._batcher, self._prober = profile, store, router, batcher, prober
        self._channels: dict[str, Channel] = {}
        self._instances: dict[str, Instance | None] = {}
        self._news: dict[str, Signal] = {}
        self._departed = Signal()
        store.feed.subscribe(self._note, nodes.nodes, gateways.assignments)
        store.feed.subscribe(self._close_superseded, identity.holders)
        self._spread = 0.0
        self.app = App("raftctl.dispatcher")
        self.app.while_leader(partial(prober.call_on_runners, self.is_linked))

    def channel(self, node_id: str) -> Channel | None:
        return self._channels.get(node_id)

    def gateway_of(self, node_id: str) -> str:
        """A manager is its own."""
        seat = self._store.view.get(gateways.assignments, node_id)
        return seat.gateway if seat else node_id

    def is_linked(self, runner: nodes.Node) -> bool:
        """As far as this gateway can tell. One that is not READY may have a seat that it never reached."""
        is_elsewhere = self.gateway_of(runner.id) not in (runner.id, self._profile.id)
        return runner.id in self._channels or (is_elsewhere and runner.state is nodes.NodeState.READY)

    async def assign_gateway(
        self, node_id: str, preference: gateways.GatewayPreference, instance: Instance | None
    ) -> tuple[str, Address] | None:
        """Count a runner that has dialled this gateway. Returns the one to which it is to go instead.

        A second copy of the runner is refused first, so that it disturbs nothing.

        A leader that stops sends its runners on, and hands over as they arrive. That must not turn them away.
        """
        for _ in range(_ASSIGN_ATTEMPTS - 1):
            with contextlib.suppress(Unavailable, OutcomeUnknown):
                return await self._try_assign(node_id, preference, instance)
            await asyncio.sleep(_ASSIGN_RETRY_DELAY)
        return await self._try_assign(node_id, preference, instance)

    async def _try_assign(
        self, node_id: str, preference: gateways.GatewayPreference, instance: Instance | None
    ) -> tuple[str, Address] | None:
        await self._claim(node_id, instance)
        others = (each for each in gateways.open_gateways(self._store.view) if each != self._profile.id)
        if preference is gateways.GatewayPreference.ANY and not all(map(self._peers.channel_to, others)):
            preference = (
                gateways.GatewayPreference.STAY
            )  # One has most likely died. The ring would send its runners straight back to it.
        gateway = await self._batcher.call(gateways.assign, node_id, self._profile.id, preference)
        await self._router.barrier()  # A runner that moves must never be shown an older state than it has seen.
        if holder := identity.conflicting_holder(self._store.view, node_id, instance):
            raise identity.superseded(nodes.name_of(self._store.view, node_id), holder)
        address = nodes.manager_addresses(self._store.view).get(gateway)
        return (gateway, address) if address and gateway != self._profile.id else None

    @contextlib.contextmanager
    def serving(self, node_id: str, channel: Channel, instance: Instance | None) -> Iterator[None]:
        """For the block, requests for the node go to `channel`."""
        if former := self._channels.get(node_id):
            former.link.close("replaced by a newer link")
        self._channels[node_id], self._instances[node_id], self._news[node_id] = channel, instance, Signal()
        if node_id != self._profile.id:
            logger.info("a runner connected", node=nodes.name_of(self._store.view, node_id))
        try:
            yield
        finally:
            if self._channels.get(node_id) is channel:
                del self._channels[node_id], self._instances[node_id], self._news[node_id]
                self._departed.fire()

    async def await_hand_off(self, timeout: float) -> None:
        """Wait until the runners that have been sent elsewhere have gone."""

        def all_have_gone() -> bool:
            return all(self.gateway_of(node_id) in (node_id, self._profile.id) for node_id in self._channels)

        await self._departed.until(all_have_gone, timeout)

    async def answer(self, node_id: str, request: r.FromRunner) -> object:
        match request:
            case r.ClaimIdentity():
                return await self._claim(node_id, request.instance)
            case r.Register():
                return await self._register(node_id, request.description)
            case r.Renew():
                return await self._batcher.renew(node_id)
            case r.ReportTasks():
                await self._batcher.call(reconciler.report, node_id, request.reports)
            case r.FetchSecrets():
                await self._router.barrier()
                return secrets.for_task(self._store.view, node_id, request.task)
            case r.ReportVolume():
                await self._batcher.call(provisioning.report, node_id, request.report)
            case r.ClaimLeases():
                return await self._batcher.call(leases.claim, node_id, request.task)
            case r.RenewLeases():
                return await self._batcher.call(leases.renew, node_id, request.task, request.before_stop)
            case r.ReportMount(disk, token, error):
                await self._batcher.call(provisioning.report_mount, node_id, disk, token, error)
            case r.ReportUnmount(disk, token, error):
                await self._batcher.call(leases.report_unmount, node_id, disk, token, error)
            case r.ReportDriverStatuses():
                await self._batcher.call(heartbeats.report_driver_statuses, node_id, request.driver_statuses)
            case r.ReportDiskSpace():
                await self._report_disk_space(node_id, request.space)
            case r.AssignSubnet():
                return await self._batcher.call(subnets.assign, node_id, request.host)
            case r.FetchLogin():
                await self._router.barrier()
                return registries.login_for(self._store.view, node_id, request.task)
            case r.CertifyRegistry():
                await self._router.barrier()
                return registry_tokens.certify(self._store.view, node_id, request)
            case r.DrainSelf():
                await self._batcher.call(drains.begin, node_id, request.timeout, True)
            case r.Deregister():
                await self._batcher.call(heartbeats.stop, node_id)
                with contextlib.suppress(Unavailable):  # So that it sees which of its runners were handed off.
                    await self._router.barrier()
            case r.NextNodeAssignment():
                return await self._next_assignment(node_id, request.known)
        return None

    async def _claim(self, node_id: str, instance: Instance | None) -> int | None:
        """Returns the instance's generation. There is none for release 0.1, or until every manager is upgraded."""
        holder = self._store.view.get(identity.holders, node_id)
        if not (holder and instance and holder.instance == instance.id):
            await self._router.barrier()
            holder = self._store.view.get(identity.holders, node_id)
        if holder and instance and holder.instance == instance.id:
            return holder.generation
        node = nodes.require(self._store.view, node_id)
        if holder and instance and not identity.may_take_over(holder, instance):
            raise identity.superseded(node.name, holder)
        is_in_doubt = not instance.in_place if instance else holder is not None
        address = holder.address if holder else node.address
        if is_in_doubt and address and await self._prober.finds_another_copy(node.key, address, instance):
            raise identity.already_running(node.name, address)
        if instance is None or not upgrades.is_done(self._store.view):
            return None
        holder = await self._batcher.call(identity.claim, node_id, instance)
        if holder.instance != instance.id:
            raise identity.superseded(node.name, holder)
        return holder.generation

    def _close_superseded(self, change: TableChange | None) -> None:
        """This runs as the claim is applied, so the former holder is shown no task that is placed after it."""
        for node_id in self._channels if change is None else self._channels.keys() & {change.key}:
            if identity.conflicting_holder(self._store.view, node_id, self._instances[node_id]):
                self._channels[node_id].link.close("another copy of the node has taken its place")

    async def _register(self, node_id: str, description: heartbeats.NodeDescription) -> r.Registration:
        await self._router.barrier()
        key = nodes.require(self._store.view, node_id).key
        error = await self._prober.error(r.Probe(node_id, key, description.address))
        ttl = await self._batcher.call(heartbeats.register, node_id, self._profile.id, description, error)
        return r.Registration(ttl / SECOND, error)

    async def _report_disk_space(self, node_id: str, space: disk_space.DiskSpace) -> None:
        """A leader refuses a whole proposal if a manager lacks one command, and other requests would be in it."""
        await self._router.barrier()
        if not upgrades.is_done(self._store.view):
            raise Conflict("disk space cannot be reported until every manager has been upgraded")
        if self._store.view.get(disk_space.by_node, node_id) != space:
            await self._batcher.call(disk_space.report, node_id, space)

    async def _next_assignment(self, node_id: str, known: r.NodeAssignment | None) -> r.NodeAssignment:
        def has_updates() -> bool:
            node_assignment = self._assignment_of(node_id)
            return (
                node_assignment is None
                or node_assignment != known
                or node_assignment.gateway not in (None, self._profile.id)
            )

        await self._router.barrier()
        if news := self._news.get(node_id):
            await news.until(has_updates)
        if (node_assignment := self._assignment_of(node_id)) is None:
            raise Unavailable("this node is being removed")
        return node_assignment

    def _assignment_of(self, node_id: str) -> r.NodeAssignment | None:
        view = self._store.view
        node, seat = view.get(nodes.nodes, node_id), view.get(gateways.assignments, node_id)
        if node is None or node.leaving:
            return None
        managers, gateway = nodes.manager_addresses(view), seat.gateway if seat else None
        return r.NodeAssignment(
            node.role, node.tenure, node.shown_state, gateway, managers, self._profile.incarnation, self._spread
        )

    def _note(self, change: TableChange | None) -> None:
        is_for_all = self._spread != (spread := gateways.redial_spread(self._store.view, self._profile.id))
        self._spread = spread
        if (
            is_for_all
            or change is None
            or (change.table is nodes.nodes and _as_manager(change.old) != _as_manager(change.new))
        ):
            for news in self._news.values():
                news.fire()
        elif change.key in self._news:
            self._news[change.key].fire()


def _as_manager(node: nodes.Node | None) -> Address | None:
    return node.address if node and node.role == nodes.MANAGER else None

"""The first steps of starting a node, for both the daemon and an embedded replica.

`open_node` refuses a second copy of a running node, binds the port, and sets up an empty directory by bootstrapping,
joining or discovery. The caller then serves as a manager or as a runner.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from statemachine.kernel.errors import Conflict, Duplicate, Removed
from statemachine.model.cluster import identity
from statemachine.model.names import check_name
from statemachine.node import bootstrap, instance_file, join
from statemachine.node.directory import DataDirectory, NodeFile, write_document
from statemachine.node.discovery import Discovery
from statemachine.node.encryption import EncryptionOptions, NodeEncryption
from statemachine.node.endpoint import Endpoint
from statemachine.node.local import NodeContext
from statemachine.protocol.encryption import Key
from statemachine.protocol.join_code import JoinCode
from statemachine.protocol.routes import ANY_MANAGER
from statemachine.replica.shared_secret import StaticCluster
from statemachine.runtime import forks
from statemachine.runtime.concurrency import off_loop
from transports import dialling, tls
from transports.address import Address, ListenAddress, as_ip


@dataclass(frozen=True)
class Bootstrap:
    """The option to set up an empty directory as the first manager of a new cluster."""

    node_ttl: float = 10.0
    quota: int | None = None


@dataclass(frozen=True)
class Join:
    """The option to set up an empty directory by joining the cluster that `peer` is in."""

    peer: Address
    code: JoinCode | None
    """The join code. It may be None if the directory holds a node already."""
    timeout: float


@dataclass(frozen=True)
class StartupPlan:
    """The options with which a node starts. An option that is None was not given, and keeps its saved value."""

    origin: Bootstrap | Join | StaticCluster | None = None
    """How to set up the directory if it holds no node yet."""
    listen: ListenAddress | None = None
    advertise: str | None = None
    name: str | None = None
    embedded: bool = False
    apps: tuple[str, ...] = ()
    """The names of the user's apps that the node will run."""
    on_discovery: Callable[[], None] | None = None
    """A callback for when the node begins to wait for its static peers. With one, `raftctl stop` ends the wait."""
    encryption: EncryptionOptions = field(default_factory=EncryptionOptions)


@contextlib.asynccontextmanager
async def open_node(directory: DataDirectory, plan: StartupPlan) -> AsyncIterator[NodeContext]:
    """Set up the directory if necessary, bind the port, and yield the node. The caller holds the directory's lock.

    If the block raises `Removed` or `Duplicate`, that is recorded in the directory, so that later starts fail at once.
    """
    if plan.name is not None:
        check_name("node", plan.name)
    node = directory.node() if plan.origin else directory.require_node()
    is_new = node is None
    encryption = await off_loop(NodeEncryption, directory, plan.encryption)
    if node:
        await _require_only_copy(directory, node)
    endpoint = _bind(plan, node)
    with endpoint.socket, forks.not_inherited(endpoint.socket.fileno()):
        if node is None:
            with encryption.setting_up():
                await _create(directory, plan, endpoint, encryption.key)
            node = directory.require_node()
            endpoint = endpoint._replace(advertise=node.advertise)
        if plan.name not in (None, node.name):
            raise Conflict(f"the node in {directory.path} is called {node.name}, and cannot be renamed")
        directory.check_not_halted()
        await off_loop(encryption.apply)
        if isinstance(plan.origin, StaticCluster):  # Kept so that it can admit a wiped peer after a plain `start`.
            write_document(directory.static_cluster, plan.origin)
        if isinstance(plan.origin, Join) and plan.origin.peer not in node.dialled.values():
            node = replace(node, dialled=node.dialled | {ANY_MANAGER: plan.origin.peer})
            write_document(directory.node_file, node)
        try:
            yield NodeContext(directory, node, endpoint, is_new=is_new, encryption_key=encryption.key)
        except Removed as error:
            directory.record_halt(error)
            raise
        except Duplicate as error:
            await off_loop(_record_refusal, directory, node, error)
            raise


async def _require_only_copy(directory: DataDirectory, node: NodeFile) -> None:
    """Refuse a copy before it changes anything, if the original answers at the address that the directory last had."""
    if (refusal := instance_file.read(directory).refusal) and refusal[0] == node.incarnation:
        raise Duplicate(refusal[1])
    if node.address and not instance_file.is_in_place(directory) and await _key_at(node.address) == node.key:
        error = identity.already_running(node.name, node.address)
        await off_loop(_record_refusal, directory, node, error)
        raise error


async def _key_at(address: Address) -> str | None:
    with contextlib.suppress(OSError):
        async with asyncio.timeout(dialling.TIMEOUT):
            with contextlib.closing(await tls.dial(address, tls.client_context(None))) as link:
                return link.key
    return None


def _record_refusal(directory: DataDirectory, node: NodeFile, error: Duplicate) -> None:
    """Save that this copy was refused. Otherwise it could take over later, while the original restarts."""
    record = replace(instance_file.read(directory), refusal=(node.incarnation, str(error)))
    with contextlib.suppress(OSError):
        write_document(directory.instances, record)


async def _create(directory: DataDirectory, plan: StartupPlan, endpoint: Endpoint, encryption_key: Key | None) -> None:
    match plan.origin:
        case Bootstrap(node_ttl, quota):
            await bootstrap.bootstrap(directory, endpoint, plan.name, node_ttl, quota, encryption_key)
        case Join(peer, code, timeout):
            assert code is not None
            await join.join(directory, endpoint, plan.name, peer, code, timeout, plan.apps, embedded=plan.embedded)
        case StaticCluster() as static_cluster:
            if plan.on_discovery:
                plan.on_discovery()
            discovery = Discovery(directory, endpoint, static_cluster, plan.name, plan.apps)
            if first_endpoint := await discovery.join_or_bootstrap(stoppable=plan.on_discovery is not None):
                await bootstrap.bootstrap(
                    directory, first_endpoint, plan.name, Bootstrap.node_ttl, None, encryption_key
                )


def _bind(plan: StartupPlan, node: NodeFile | None) -> Endpoint:
    """Bind the node's port.

    Port 0 picks one at the first start and keeps it. An empty `advertise` clears that option.
    """
    advertise = (node.advertise if node and plan.advertise is None else plan.advertise) or None
    if plan.listen is None and node is None and isinstance(plan.origin, StaticCluster):
        return _bind_as_one_of(plan.origin.peers, advertise)
    listen = plan.listen or (node.listen if node else ListenAddress())
    if node and node.address and listen.port == 0:
        listen = ListenAddress(listen.host, node.listen.port)
    return Endpoint.bind(listen, advertise)


def _bind_as_one_of(peers: tuple[Address, ...], advertise: str | None) -> Endpoint:
    """Bind the port that all of `--peers` use or, if those are on one machine, their first free address."""
    ports = {peer.port for peer in peers}
    if len(ports) == 1 and not any((ip := as_ip(peer.host)) and ip.is_loopback for peer in peers):
        return Endpoint.bind(ListenAddress("", *ports), advertise)
    for peer in peers:
        with contextlib.suppress(Conflict):
            return Endpoint.bind(ListenAddress(peer.host, peer.port), advertise)
    raise Conflict("none of the peers' addresses is free on this machine.\nSay which to bind with --listen.")

"""The requests of operators, managers and runners, each with the type of its answer, and whom each is for."""

from typing import Annotated, Literal

import msgspec

from statemachine.model.cluster.disk_space import DiskSpace
from statemachine.model.cluster.heartbeats import NodeDescription
from statemachine.model.cluster.instances import Instance
from statemachine.model.cluster.nodes import MANAGER, DriverStatus
from statemachine.model.containers.registries import Login
from statemachine.model.containers.subnets import Subnet
from statemachine.model.disks.leases import LeaseGrant
from statemachine.model.disks.provisioning import VolumeReport
from statemachine.model.disks.records import Source
from statemachine.model.jobs.tasks import Report
from statemachine.protocol.requests.admission import FromAnonymous
from statemachine.protocol.requests.store import (
    AwaitGrant as AwaitGrant,
    Backup as Backup,
    Barrier as Barrier,
    Changes as Changes,
    CloseCursor as CloseCursor,
    Entries as Entries,
    NextBytes as NextBytes,
    NextChanges as NextChanges,
    NextEntries as NextEntries,
    NextRows as NextRows,
    Read as Read,
    Reads as Reads,
    Rows as Rows,
    Scan as Scan,
    Submit as Submit,
    Watch as Watch,
)
from statemachine.protocol.rpc import Request as Request, T as T, ask as ask
from statemachine.protocol.types import Consistency, NodeInfo, Status
from transports.address import Address


class GetStatus(Request[Status], tag="GetStatus"):
    pass


class ListNodes(Request[list[NodeInfo]], tag="ListNodes"):
    pass


class Check(Request[Consistency], tag="Check"):
    pass


class GetJoinAddress(Request[tuple[Address, bytes]], tag="Introduce"):
    """What a join code must carry: the gateway's address, and the fingerprint of the cluster's CA."""


class Certify(Request[tuple[bytes, bytes]], tag="Certify"):
    """A user's certificate, and the CA's. It grants nothing until a user's record pins its key."""

    name: str
    public_key: bytes


class RegistryToken(msgspec.Struct):
    address: Address
    authority: bytes
    token: str


class OpenRegistry(Request[RegistryToken], tag="OpenRegistry"):
    """For these repositories or, with none, for the list of them."""

    repositories: Annotated[tuple[str, ...], msgspec.Meta(max_length=16)]
    push: bool = False


class ReadIndex(Request[int], tag="ReadIndex"):
    pass


class LiveVoters(Request[list[str]], tag="Census"):
    """The voters that the leader hears from, itself included."""


class HandOver(Request[str], tag="HandOver"):
    """To the node named or, with None, to any node but `former`. Returns the successor's ID."""

    node: str | None
    former: str | None


class RemoveNode(Request[None], tag="RemoveNode"):
    node: str
    force: bool = False


class DemoteNode(Request[None], tag="DemoteNode"):
    node: str


class Probe(Request[str | None], tag="Reach"):
    """Dial a node that says it is at `address`. Returns what went wrong, if anything."""

    node: str
    key: str
    address: Address


class Identify(Request[tuple[Instance | None, int]], tag="Identify"):
    """Between managers. Returns the instance that answers, and how many committed entries it has synced."""


class ClaimIdentity(Request[int | None], tag="ClaimIdentity"):
    """Returns the instance's generation, or None until every manager is upgraded. Raises `Duplicate`."""

    instance: Instance


class Registration(msgspec.Struct):
    ttl: float
    error: str | None = msgspec.field(name="trouble")


class Register(Request[Registration], tag="Register"):
    """This and the others in `FromRunner` speak for the node whose runner has the link."""

    description: NodeDescription = msgspec.field(name="offer")


class Renew(Request[bool], tag="Renew"):
    """False means that the session has lapsed."""


class ReportTasks(Request[None], tag="ReportTasks"):
    reports: tuple[Report, ...]


class FetchSecrets(Request[dict[str, bytes]], tag="FetchSecrets"):
    """By variable."""

    task: str


class ReportVolume(Request[None], tag="ReportVolume"):
    report: VolumeReport


class ClaimLeases(Request[LeaseGrant], tag="ClaimLeases"):
    task: str


class RenewLeases(Request[LeaseGrant], tag="RenewLeases"):
    task: str
    before_stop: bool = False


class ReportMount(Request[None], tag="ReportMount"):
    disk: str
    token: int
    error: str | None = msgspec.field(name="trouble")


class ReportUnmount(Request[None], tag="ReportUnmount"):
    disk: str
    token: int
    error: str | None = msgspec.field(name="trouble")


class ReportDriverStatuses(Request[None], tag="ReportAbilities"):
    driver_statuses: tuple[DriverStatus, ...] = msgspec.field(name="abilities")


class ReportDiskSpace(Request[None], tag="ReportDiskSpace"):
    space: DiskSpace


class AssignSubnet(Request[Subnet], tag="AssignSubnet"):
    host: str


class FetchLogin(Request[Login | None], tag="FetchLogin"):
    """For the registry that has this task's image."""

    task: str


class CertifyRegistry(Request[tuple[bytes, bytes]], tag="CertifyRegistry"):
    """A certificate for the registry that this task is, and that of the CA whose passes it is to accept."""

    task: str
    public_key: bytes


class DrainSelf(Request[None], tag="DrainMe"):
    """Until this node is next started."""

    timeout: int = msgspec.field(name="patience")


class Deregister(Request[None], tag="Goodbye"):
    pass


class NodeAssignment(msgspec.Struct):
    """What a node must know of its place in the cluster."""

    role: str
    tenure: int
    state: str
    gateway: str | None
    managers: dict[str, Address]
    incarnation: str
    redial_spread: float = 0

    def promotes(self, tenure: int) -> bool:
        """For a runner. One from before its last demotion does not: with no log, it must never vote as who it was."""
        return self.role == MANAGER and self.tenure >= tenure


class NextNodeAssignment(Request[NodeAssignment], tag="NextPosting"):
    """Waits until it differs from the one that is `known`."""

    known: NodeAssignment | None


class GetDigest(Request[str | None], tag="Digest"):
    index: int


class Output(msgspec.Struct):
    data: bytes
    offset: int
    skipped: int
    """How much, just before `offset`, was asked for and is not kept."""
    ended: bool
    """The task is over, and nothing follows `data`."""
    written: int | None = None
    """How far a task that is not over has got."""


class ReadOutput(Request[Output], tag="ReadOutput"):
    node: str
    task: str
    stream: Literal["stdout", "stderr"]
    offset: int
    wait: bool
    """Wait a little for more, if the task is still running."""
    is_live: bool = False
    tail: Annotated[int, msgspec.Meta(ge=0)] | None = None
    """Begin this many lines before the end, whatever the offset."""
    sidecar: str | None = None


class FilePiece(msgspec.Struct):
    path: bytes
    offset: int
    data: bytes
    is_last: bool
    executable: bool


class Files(msgspec.Struct):
    pieces: list[FilePiece]
    refused: list[str]
    """What matches, and is not sent, with the reason."""
    resume: tuple[int, int] | None


class ReadFiles(Request[Files], tag="ReadFiles"):
    """Some of an ended task's result files, from this file and this offset in it."""

    node: str
    task: str
    start: tuple[Annotated[int, msgspec.Meta(ge=0)], Annotated[int, msgspec.Meta(ge=0)]]


class VolumePage(msgspec.Struct):
    data: bytes
    copied: int
    total: int
    digest: str | None
    """Of all that was sent, with the last page."""


class ReadVolume(Request[VolumePage], tag="ReadVolume"):
    """For the node that is to fill `incoming`. Pages are read in order, and page 0 begins again."""

    node: str
    volume: str
    incoming: str
    page: int

    @property
    def source(self) -> Source:
        return Source(self.node, self.volume)


class DrainNode(Request[None], tag="DrainNode"):
    """What `stop --drain` asks of its own daemon, since a runner's socket may only read."""

    node: str
    timeout: int = msgspec.field(name="patience")


class StopNode(Request[int], tag="StopNode"):
    """Returns the daemon's process ID."""

    node: str
    kill_tasks: bool


ForLeader = Submit | ReadIndex | LiveVoters | HandOver | RemoveNode | DemoteNode
ForNodeFiles = ReadOutput | ReadFiles | ReadVolume
ForRunner = ForNodeFiles | DrainNode | StopNode
AboutDisks = ReportDiskSpace | ReportVolume | ClaimLeases | RenewLeases | ReportMount | ReportUnmount
AboutDrivers = ReportDriverStatuses | AssignSubnet | FetchLogin | CertifyRegistry
AboutNode = ClaimIdentity | Register | Renew | DrainSelf | Deregister | NextNodeAssignment
FromRunner = AboutNode | ReportTasks | FetchSecrets | AboutDisks | AboutDrivers
ForCursor = Watch | NextRows | Scan | NextEntries | Backup | NextBytes | CloseCursor
ForGateway = (
    Read
    | Reads
    | AwaitGrant
    | Barrier
    | GetStatus
    | ListNodes
    | Check
    | GetJoinAddress
    | Certify
    | OpenRegistry
    | NextChanges
    | GetDigest
    | Probe
    | Identify
)
AnyRequest = FromAnonymous | ForLeader | ForRunner | FromRunner | ForCursor | ForGateway

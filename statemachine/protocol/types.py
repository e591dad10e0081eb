"""The types in which a gateway describes the cluster. Their fields are also the JSON that the command line prints."""

import datetime

import msgspec

from statemachine.kernel.public import public

SNAPSHOT_MAGIC = b"raftctl snapshot"
"""The first bytes of a snapshot file or a backup file."""


@public
class Change(msgspec.Struct, frozen=True, omit_defaults=True):
    """A key was set or, if `value` is None, deleted."""

    key: str
    value: bytes | None
    revision: int
    previous: bytes | None = None
    """The value that the change replaced or deleted, if there was one and the watch asked for it."""


@public
class GpuUsage(msgspec.Struct, frozen=True):
    """The use of one GPU, which `name` gives by its index. What `nvidia-smi` does not report is None."""

    name: str
    utilization: float | None = None
    """The share of the time in which it was busy, from 0 to 1."""
    memory: int | None = None
    total_memory: int | None = None


@public
class NodeUsage(msgspec.Struct, frozen=True):
    """The measured use of a node's whole machine, by tasks and by anything else. Memory is in bytes."""

    cpu: float
    """The number of cores that were busy, out of `cores`."""
    cores: int
    memory: int
    total_memory: int
    gpus: tuple[GpuUsage, ...] = ()


@public
class NodeInfo(msgspec.Struct, frozen=True):
    """One node of the cluster, with its state, its capacity and the resources that its tasks use."""

    id: str
    name: str
    address: str | None
    role: str
    state: str
    leader: bool
    voting: bool
    gateway: str | None
    """For a runner, the name of the manager that serves it."""
    version: str
    labels: dict[str, str]
    cpu: float
    memory: int
    used_cpu: float
    used_memory: int
    tasks: int
    reason: str | None
    """Why the node is not ready although its runner is up, or that the node is out of disk space."""
    gpus: tuple[str, ...] = ()
    """The indexes of the GPUs that the node offers."""
    free_gpus: tuple[str, ...] = ()
    gpu_problem: str | None = None
    """Why the node offers fewer GPUs than it should."""
    resources: dict[str, int] = {}
    """The counted resources that the node offers."""
    free_resources: dict[str, int] = {}
    usage: NodeUsage | None = None
    """The measured use, if it was asked for and the node answered. `used_cpu` and `used_memory` are reservations."""


@public
class Event(msgspec.Struct, frozen=True):
    """One line of the cluster's history. `subject` is the name of a node, a job or a disk."""

    number: int
    time: datetime.datetime
    kind: str
    subject: str
    message: str
    user: str | None = None
    """The user whose request caused the event, if one did."""
    code: str = "unknown"
    """A stable string for programs to test, such as `job_failed`. It is `unknown` for an event of release 0.1."""


@public
class LocalNode(msgspec.Struct, frozen=True):
    """The node that a `Status` describes."""

    id: str
    name: str
    address: str | None
    pid: int | None
    role: str
    state: str
    version: str


@public
class HealthCheck(msgspec.Struct, frozen=True):
    """The result of one of the checks in a `Status`."""

    name: str
    ok: bool
    detail: str


@public
class Status(msgspec.Struct, frozen=True):
    """One node's health."""

    node: LocalNode
    leader: str | None
    term: int | None
    applied_index: int | None
    failure_tolerance: int
    healthy: bool
    checks: list[HealthCheck]
    down_nodes: list[str] = []
    """The names of the cluster's nodes that are down. They do not make this node unhealthy."""


@public
class Consistency(msgspec.Struct, frozen=True):
    """The managers' state digests at one log index, by manager name. A manager that did not answer has None."""

    consistent: bool
    index: int
    digests: dict[str, str | None]

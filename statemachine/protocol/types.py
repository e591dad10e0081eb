"""What a gateway says of the cluster. The fields here are the JSON that the command line prints."""

import datetime

import msgspec

from statemachine.kernel.public import public

SNAPSHOT_MAGIC = b"raftctl snapshot"
"""How a snapshot or a backup begins."""


@public
class Change(msgspec.Struct, frozen=True):
    """A key was set or, if `value` is None, deleted."""

    key: str
    value: bytes | None
    revision: int


@public
class NodeInfo(msgspec.Struct, frozen=True):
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
    """Why it is not ready although its runner is up, or that it is out of disk space."""


@public
class Event(msgspec.Struct, frozen=True):
    """One line of the cluster's history. `subject` is the name of a node, a job or a disk."""

    number: int
    time: datetime.datetime
    kind: str
    subject: str
    message: str


class LocalNode(msgspec.Struct, frozen=True):
    id: str
    name: str
    address: str | None
    pid: int | None
    role: str
    state: str
    version: str


class HealthCheck(msgspec.Struct, frozen=True):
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


@public
class Consistency(msgspec.Struct, frozen=True):
    """The managers' digests at one index, by name. One that did not answer has None."""

    consistent: bool
    index: int
    digests: dict[str, str | None]

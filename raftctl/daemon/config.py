"""What the command line tells a daemon that it starts, and what the daemon tells it back."""

from typing import Literal

import msgspec

from raftctl.daemon.apps import AppSource
from statemachine.node.directory import Document
from transports.address import Address, ListenAddress


class Options(Document, frozen=True):
    """The daemon's own options, which are remembered between starts. For a resource, None is what the machine has."""

    labels: dict[str, str] | None = None
    cpu: float | None = None
    memory: int | None = None
    metrics: ListenAddress | None = None
    keep_tasks: int | None = None
    keep_tasks_for: float | None = None
    release_dir: str | None = None
    containerd: str | None = None
    """For this and the last, an empty path forgets the one that was given."""


class DaemonConfig(msgspec.Struct, kw_only=True):
    """An option that is None was not given. This holds secrets, so it goes by pipe, and never by argument."""

    action: Literal["bootstrap", "join", "start"]
    data_dir: str
    request_timeout: float
    listen: ListenAddress | None = None
    advertise: str | None = None
    name: str | None = None
    options: Options = Options()
    node_ttl: float = 10.0
    quota: int | None = None
    peer: Address | None = None
    code: tuple[bytes, bytes] | None = None
    peers: list[Address] | None = None
    secret: str = ""
    app: AppSource | None = None


class Serving(msgspec.Struct, tag=True):
    """The node's socket answers."""


class Ready(msgspec.Struct, tag=True):
    """The node is READY, its published ports accept, and a manager votes."""


class Unreachable(msgspec.Struct, tag=True):
    """The node runs, and is not READY, because its address does not work."""

    error: str


class Failed(msgspec.Struct, tag=True):
    code: int
    message: str


Progress = Serving | Ready | Unreachable | Failed

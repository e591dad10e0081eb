"""Replicated state and jobs for Python programs: `import statemachine as sm`, then `sm.connect()`.

This module lists the public names. The packages form layers, each of which imports only those after it: `testing`,
`embedded`, `node`, `replica`, `client` and `raft`, `protocol`, `runtime`, `model`, `kernel`. To see how the library is
used, read `client/cluster.py` first; to see how state is defined, `kernel/app.py`.
"""

import importlib
from typing import TYPE_CHECKING

from statemachine.client.api.mirror import Mirror
from statemachine.client.api.sessions import AsyncHeld, AsyncSession, Held, Session
from statemachine.client.blocking import Cluster, connect
from statemachine.client.cluster import AsyncCluster, connect_async
from statemachine.kernel.app import App
from statemachine.kernel.errors import (
    CommandFailed,
    Conflict,
    Denied,
    Error,
    FellBehind,
    Halted,
    Invalid,
    LockLost,
    NotFound,
    OutcomeUnknown,
    OutputMissing,
    Rejected,
    Timeout,
    TooLarge,
    Unavailable,
)
from statemachine.kernel.hooks import AsyncLeadership, Leadership
from statemachine.kernel.records import Record
from statemachine.kernel.tables import Index, Table
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View
from statemachine.model.kv.store import Entry
from statemachine.protocol.types import Change, Consistency, Event, NodeInfo, Status

# These load on first use: jobs, the engine, TLS and the logger are slow to import, and many programs need none of them.
if TYPE_CHECKING:
    from statemachine.client.api.images import ImageInfo
    from statemachine.client.api.jobs import TaskStory
    from statemachine.client.api.nodes import Invite
    from statemachine.client.api.results import Fetched
    from statemachine.client.jobspec.job import Job
    from statemachine.embedded.blocking import Replica
    from statemachine.embedded.replica import AsyncReplica
    from statemachine.model.cluster.config import Setting
    from statemachine.model.cluster.drains import DrainProgress
    from statemachine.model.cluster.users import UserInfo
    from statemachine.model.containers.subnets import NetworkInfo
    from statemachine.model.disks.views import DiskInfo
    from statemachine.model.jobs.plan import JobChange
    from statemachine.model.jobs.retention import Retention
    from statemachine.model.jobs.secrets import SecretInfo
    from statemachine.model.jobs.views import JobInfo, TaskInfo, Why
    from statemachine.model.services.endpoints import ServiceAddress
    from statemachine.replica.watch.rows import RowChange
    from statemachine.runtime.logs import enable_logging
else:
    _LAZY = {
        "AsyncReplica": "embedded.replica",
        "DiskInfo": "model.disks.views",
        "DrainProgress": "model.cluster.drains",
        "Fetched": "client.api.results",
        "ImageInfo": "client.api.images",
        "Invite": "client.api.nodes",
        "Job": "client.jobspec.job",
        "JobChange": "model.jobs.plan",
        "JobInfo": "model.jobs.views",
        "NetworkInfo": "model.containers.subnets",
        "Replica": "embedded.blocking",
        "Retention": "model.jobs.retention",
        "RowChange": "replica.watch.rows",
        "SecretInfo": "model.jobs.secrets",
        "UserInfo": "model.cluster.users",
        "ServiceAddress": "model.services.endpoints",
        "Setting": "model.cluster.config",
        "TaskInfo": "model.jobs.views",
        "TaskStory": "client.api.jobs",
        "Why": "model.jobs.views",
        "enable_logging": "runtime.logs",
    }

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)

    def __dir__():
        return [*globals(), *_LAZY]


__all__ = [
    "App",
    "AsyncCluster",
    "AsyncHeld",
    "AsyncLeadership",
    "AsyncReplica",
    "AsyncSession",
    "Change",
    "Cluster",
    "CommandFailed",
    "Conflict",
    "Consistency",
    "Denied",
    "DiskInfo",
    "DrainProgress",
    "Entry",
    "Error",
    "Event",
    "FellBehind",
    "Fetched",
    "Halted",
    "Held",
    "ImageInfo",
    "Index",
    "Invalid",
    "Invite",
    "Job",
    "JobChange",
    "JobInfo",
    "Leadership",
    "LockLost",
    "Mirror",
    "NetworkInfo",
    "NodeInfo",
    "NotFound",
    "OutcomeUnknown",
    "OutputMissing",
    "Record",
    "Rejected",
    "Replica",
    "Retention",
    "RowChange",
    "SecretInfo",
    "ServiceAddress",
    "Session",
    "Setting",
    "Status",
    "Table",
    "TaskInfo",
    "TaskStory",
    "Timeout",
    "TooLarge",
    "Transaction",
    "Unavailable",
    "UserInfo",
    "View",
    "Why",
    "connect",
    "connect_async",
    "enable_logging",
]

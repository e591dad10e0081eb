"""Replicated state and jobs for Python programs: `import statemachine as sm`, then `sm.connect()`."""

import importlib
from typing import TYPE_CHECKING

from statemachine.client.blocking import Cluster, connect
from statemachine.client.claims import AsyncHeld, AsyncSession, Held, Session
from statemachine.client.cluster import AsyncCluster, connect_async
from statemachine.client.mirror import Mirror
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
from statemachine.model.kv import Entry
from statemachine.protocol.documents import Change, Consistency, Event, NodeInfo, Status

# A program that reads a key has no use for jobs, the engine, TLS or the logger, which take a while to import.
if TYPE_CHECKING:
    from statemachine.client.fetching import Fetched
    from statemachine.client.images import ImageInfo
    from statemachine.client.job import Job
    from statemachine.client.jobs import TaskStory
    from statemachine.client.nodes import Invite
    from statemachine.embedded.blocking import Replica
    from statemachine.embedded.replica import AsyncReplica
    from statemachine.logs import enable_logging
    from statemachine.model.config import Setting
    from statemachine.model.disk_listings import DiskInfo
    from statemachine.model.drains import DrainProgress
    from statemachine.model.listings import JobInfo, TaskInfo, Why
    from statemachine.model.previews import JobChange
    from statemachine.model.publications import ServiceAddress
    from statemachine.model.retention import Retention
    from statemachine.model.secrets import SecretInfo
    from statemachine.model.subnets import NetworkInfo
    from statemachine.model.users import UserInfo
    from statemachine.replica.table_watch import RowChange
else:
    _LAZY = {
        "AsyncReplica": "embedded.replica",
        "DiskInfo": "model.disk_listings",
        "DrainProgress": "model.drains",
        "Fetched": "client.fetching",
        "ImageInfo": "client.images",
        "Invite": "client.nodes",
        "Job": "client.job",
        "JobChange": "model.previews",
        "JobInfo": "model.listings",
        "NetworkInfo": "model.subnets",
        "Replica": "embedded.blocking",
        "Retention": "model.retention",
        "RowChange": "replica.table_watch",
        "SecretInfo": "model.secrets",
        "UserInfo": "model.users",
        "ServiceAddress": "model.publications",
        "Setting": "model.config",
        "TaskInfo": "model.listings",
        "TaskStory": "client.jobs",
        "Why": "model.listings",
        "enable_logging": "logs",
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

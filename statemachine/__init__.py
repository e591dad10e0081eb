"""Replicated state and jobs for Python programs: `import statemachine as sm`, then `sm.connect()`."""

from statemachine.client.blocking import Cluster, connect
from statemachine.client.cluster import AsyncCluster, connect_async
from statemachine.client.job import Job
from statemachine.client.nodes import Invite
from statemachine.kernel.app import App
from statemachine.kernel.errors import (
    CommandFailed,
    Conflict,
    Denied,
    Error,
    Invalid,
    NotFound,
    OutcomeUnknown,
    Rejected,
    Timeout,
    TooLarge,
    Unavailable,
)
from statemachine.kernel.hooks import AsyncLeadership
from statemachine.kernel.records import Record
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View
from statemachine.model.kv import Entry
from statemachine.model.listings import JobInfo, TaskInfo
from statemachine.protocol.documents import Consistency, NodeInfo, Status

__all__ = [
    "App",
    "AsyncCluster",
    "AsyncLeadership",
    "Cluster",
    "CommandFailed",
    "Conflict",
    "Consistency",
    "Denied",
    "Entry",
    "Error",
    "Invalid",
    "Invite",
    "Job",
    "JobInfo",
    "NodeInfo",
    "NotFound",
    "OutcomeUnknown",
    "Record",
    "Rejected",
    "Status",
    "TaskInfo",
    "Timeout",
    "TooLarge",
    "Transaction",
    "Unavailable",
    "View",
    "connect",
    "connect_async",
]

"""Replicated state and jobs for Python programs: `import statemachine as sm`, then `sm.connect()`.

This module lists the public names. Each is imported as `X as X`, which tells type checkers and editors that it is
exported.

The packages form layers, each of which imports only those after it: `testing`, `embedded`, `node`, `replica`, `client`
and `raft`, `protocol`, `runtime`, `model`, `kernel`. To see how the library is used, read `client/cluster.py` first; to
see how state is defined, `kernel/app.py`.
"""

import importlib
from typing import TYPE_CHECKING

from statemachine.client.api.mirror import Mirror as Mirror
from statemachine.client.api.sessions import (
    AsyncHeld as AsyncHeld,
    AsyncSession as AsyncSession,
    Held as Held,
    Session as Session,
)
from statemachine.client.api.watch import AsyncWatch as AsyncWatch, Watch as Watch
from statemachine.client.blocking import Cluster as Cluster, connect as connect
from statemachine.client.cluster import AsyncCluster as AsyncCluster, connect_async as connect_async
from statemachine.client.recipes.lock_objects import AsyncLock as AsyncLock, Lock as Lock
from statemachine.kernel.app import App as App
from statemachine.kernel.errors import (
    CommandFailed as CommandFailed,
    Conflict as Conflict,
    Denied as Denied,
    Error as Error,
    FellBehind as FellBehind,
    Halted as Halted,
    Invalid as Invalid,
    LockLost as LockLost,
    NotFound as NotFound,
    OutcomeUnknown as OutcomeUnknown,
    OutputMissing as OutputMissing,
    Rejected as Rejected,
    Timeout as Timeout,
    TooLarge as TooLarge,
    Unavailable as Unavailable,
)
from statemachine.kernel.hooks import AsyncLeadership as AsyncLeadership, Leadership as Leadership
from statemachine.kernel.records import Record as Record
from statemachine.kernel.tables import Index as Index, Table as Table
from statemachine.kernel.transaction import Transaction as Transaction
from statemachine.kernel.views import View as View
from statemachine.model.kv.store import Entry as Entry
from statemachine.protocol.types import (
    Change as Change,
    Consistency as Consistency,
    Event as Event,
    NodeInfo as NodeInfo,
    Status as Status,
)

# These load on first use: jobs, the engine, TLS and the logger are slow to import, and many programs need none of them.
if TYPE_CHECKING:
    from statemachine.client.api.images import ImageInfo as ImageInfo
    from statemachine.client.api.jobs import TaskStory as TaskStory
    from statemachine.client.api.nodes import Invite as Invite
    from statemachine.client.api.results import Fetched as Fetched
    from statemachine.client.api.tables import RowChange as RowChange
    from statemachine.client.jobspec.job import Job as Job
    from statemachine.client.recipes.barriers import AsyncBarrier as AsyncBarrier, Barrier as Barrier
    from statemachine.client.recipes.lock_watch import AsyncLockWatch as AsyncLockWatch, LockWatch as LockWatch
    from statemachine.client.recipes.queues import (
        AsyncQueue as AsyncQueue,
        AsyncQueueItem as AsyncQueueItem,
        Queue as Queue,
        QueueItem as QueueItem,
    )
    from statemachine.embedded.blocking import Replica as Replica
    from statemachine.embedded.replica import AsyncReplica as AsyncReplica
    from statemachine.model.apps.views import TableInfo as TableInfo, TableRow as TableRow
    from statemachine.model.cluster.config import Setting as Setting
    from statemachine.model.cluster.drains import DrainProgress as DrainProgress
    from statemachine.model.cluster.rotation import CaInfo as CaInfo
    from statemachine.model.cluster.tokens import UserToken as UserToken
    from statemachine.model.cluster.users import UserInfo as UserInfo
    from statemachine.model.containers.images import NodeImage as NodeImage, PruneResult as PruneResult
    from statemachine.model.containers.subnets import NetworkInfo as NetworkInfo
    from statemachine.model.disks.views import DiskInfo as DiskInfo
    from statemachine.model.jobs.plan import JobChange as JobChange
    from statemachine.model.jobs.retention import Retention as Retention
    from statemachine.model.jobs.secrets import SecretInfo as SecretInfo
    from statemachine.model.jobs.views import (
        IterationInfo as IterationInfo,
        JobInfo as JobInfo,
        TaskInfo as TaskInfo,
        Why as Why,
    )
    from statemachine.model.kv.imports import EtcdImport as EtcdImport
    from statemachine.model.kv.lock_views import ContenderInfo as ContenderInfo, LockInfo as LockInfo
    from statemachine.model.kv.queues import QueueInfo as QueueInfo
    from statemachine.model.services.endpoints import ServiceAddress as ServiceAddress
    from statemachine.node.rotation import trust_ca as trust_ca, trust_ca_async as trust_ca_async
    from statemachine.protocol.requests.logs import CommandInfo as CommandInfo
    from statemachine.runtime.logs import enable_logging as enable_logging
else:
    _LAZY = {
        "AsyncBarrier": "client.recipes.barriers",
        "AsyncLockWatch": "client.recipes.lock_watch",
        "AsyncQueue": "client.recipes.queues",
        "AsyncQueueItem": "client.recipes.queues",
        "AsyncReplica": "embedded.replica",
        "Barrier": "client.recipes.barriers",
        "CaInfo": "model.cluster.rotation",
        "CommandInfo": "protocol.requests.logs",
        "ContenderInfo": "model.kv.lock_views",
        "DiskInfo": "model.disks.views",
        "DrainProgress": "model.cluster.drains",
        "EtcdImport": "model.kv.imports",
        "Fetched": "client.api.results",
        "ImageInfo": "client.api.images",
        "Invite": "client.api.nodes",
        "IterationInfo": "model.jobs.views",
        "Job": "client.jobspec.job",
        "JobChange": "model.jobs.plan",
        "JobInfo": "model.jobs.views",
        "LockInfo": "model.kv.lock_views",
        "LockWatch": "client.recipes.lock_watch",
        "NetworkInfo": "model.containers.subnets",
        "NodeImage": "model.containers.images",
        "PruneResult": "model.containers.images",
        "Queue": "client.recipes.queues",
        "QueueInfo": "model.kv.queues",
        "QueueItem": "client.recipes.queues",
        "Replica": "embedded.blocking",
        "Retention": "model.jobs.retention",
        "RowChange": "client.api.tables",
        "SecretInfo": "model.jobs.secrets",
        "ServiceAddress": "model.services.endpoints",
        "Setting": "model.cluster.config",
        "TableInfo": "model.apps.views",
        "TableRow": "model.apps.views",
        "TaskInfo": "model.jobs.views",
        "TaskStory": "client.api.jobs",
        "UserInfo": "model.cluster.users",
        "UserToken": "model.cluster.tokens",
        "Why": "model.jobs.views",
        "enable_logging": "runtime.logs",
        "trust_ca": "node.rotation",
        "trust_ca_async": "node.rotation",
    }

    _LOADED = [name for name, value in globals().items() if getattr(value, "__module__", "").startswith(__name__)]
    __all__ = sorted([*_LOADED, *_LAZY])

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)

    def __dir__():
        return [*globals(), *_LAZY]

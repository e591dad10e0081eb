"""The async client of a cluster. Parts that only some programs use are slow to import, so they load on first use."""

from __future__ import annotations

import contextlib
import copy
import datetime
import os
import re
import warnings
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from statemachine.client.api.base import Api, LazyApi
from statemachine.client.api.kv import AsyncKv
from statemachine.client.api.sessions import AsyncSession, SessionRenewer
from statemachine.client.recipes import locks as locking
from statemachine.client.recipes.lock_objects import AsyncLock
from statemachine.client.rpc.client import DEFAULT_TIMEOUT, Caller
from statemachine.client.rpc.connection import Connection, dial_and_greet
from statemachine.client.rpc.retry import after_write
from statemachine.kernel.commands import Command, P, Query, T
from statemachine.kernel.errors import Denied, Invalid, OutcomeUnknown, Unavailable
from statemachine.kernel.public import public
from statemachine.kernel.tables import K, R, Table
from statemachine.model.kv import queues
from statemachine.model.kv.locks import SHARED
from statemachine.model.kv.queues import QueueInfo
from statemachine.node.directory import DataDirectory
from statemachine.protocol.types import Consistency, Event, NodeInfo, Status
from statemachine.runtime.concurrency import off_loop
from transports import unix
from transports.link import Link

if TYPE_CHECKING:
    from statemachine.client.api.apps import AsyncApps
    from statemachine.client.api.ca import AsyncCa
    from statemachine.client.api.config import AsyncConfig
    from statemachine.client.api.disks import AsyncDisks
    from statemachine.client.api.images import AsyncImages, AsyncRegistry
    from statemachine.client.api.jobs import AsyncJobs
    from statemachine.client.api.nodes import AsyncNodes
    from statemachine.client.api.problems import Problem
    from statemachine.client.api.secrets import AsyncSecrets
    from statemachine.client.api.tables import RowChange
    from statemachine.client.api.users import AsyncUsers
    from statemachine.client.jobspec.job import MapOptions
    from statemachine.client.recipes.barriers import AsyncBarrier
    from statemachine.client.recipes.lock_views import AsyncLocks
    from statemachine.client.recipes.queues import AsyncQueue
    from statemachine.model.containers.subnets import NetworkInfo

DEFAULT_TTL = 10.0
MAP_TTL = 60.0
_ADDRESS = re.compile(r"\w+://.*|[^/]+:\d+")


@public
class AsyncCluster:
    """An async client of a cluster. Await it, or enter it with `async with`."""

    jobs: LazyApi[AsyncJobs] = LazyApi("api.jobs", "AsyncJobs")
    locks: LazyApi[AsyncLocks] = LazyApi("recipes.lock_views", "AsyncLocks")
    disks: LazyApi[AsyncDisks] = LazyApi("api.disks", "AsyncDisks")
    nodes: LazyApi[AsyncNodes] = LazyApi("api.nodes", "AsyncNodes")
    registry: LazyApi[AsyncRegistry] = LazyApi("api.images", "AsyncRegistry")
    images: LazyApi[AsyncImages] = LazyApi("api.images", "AsyncImages")
    secrets: LazyApi[AsyncSecrets] = LazyApi("api.secrets", "AsyncSecrets")
    users: LazyApi[AsyncUsers] = LazyApi("api.users", "AsyncUsers")
    config: LazyApi[AsyncConfig] = LazyApi("api.config", "AsyncConfig")
    apps: LazyApi[AsyncApps] = LazyApi("api.apps", "AsyncApps")
    ca: LazyApi[AsyncCa] = LazyApi("api.ca", "AsyncCa")

    def __init__(self, caller: Caller, renewer: SessionRenewer | None = None) -> None:
        self._keeper = renewer or SessionRenewer(caller)
        self._caller, self.kv = caller, AsyncKv(caller)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Release the locks and sessions that are still held, and close the connection."""
        try:
            await self._keeper.close()
        finally:
            await self._caller.close()

    def options(self, *, timeout: float | None = None, request_id: str | None = None) -> Self:
        """Return a view of this client with another request timeout, or one that retries the write `request_id`."""
        other = copy.copy(self)
        other._caller = self._caller.options(timeout, request_id)
        other.kv = AsyncKv(other._caller)
        return other

    async def call(self, command: Command[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a command of the cluster's app on every replica, and return its result."""
        return await self._caller.call(command, *args, **kwargs)

    async def query(self, query: Query[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a query of the cluster's app as a linearizable read, and return its result."""
        return await self._caller.read(query, *args, **kwargs)

    def watch(self, table: Table[K, R], *, after_revision: int | None = None) -> AsyncGenerator[RowChange[K, R], None]:
        """Yield the rows of one of the app's tables as they are now, and then every change in order.

        With `after_revision`, yield only the changes after the one with that revision. The watch goes on through
        elections and lost connections, and raises `FellBehind` instead of leaving a gap.
        """
        from statemachine.client.api import tables

        return tables.watch(self._caller, table, after_revision)

    async def compact(self) -> int:
        """Return once no manager's log holds an earlier command, with the log index of the last of those.

        Each manager takes a snapshot in turn, so all must be running. A large state may need a longer request timeout.
        """
        from statemachine.protocol.requests.logs import CompactLogs

        return await self._caller.request(CompactLogs())

    def session(self, *, ttl: float = DEFAULT_TTL) -> AbstractAsyncContextManager[AsyncSession]:
        """Open a session that is renewed until the block ends. If this process dies, it expires in `ttl` seconds."""
        return locking.session(self._caller.without_request_id(), self._keeper, ttl)

    def lock(
        self, name: str, *, ttl: float = DEFAULT_TTL, timeout: float | None = None, shared: bool = False
    ) -> AsyncLock:
        """Return a fair lock, to hold in a `with` block or between `acquire` and `release`. It is not re-entrant.

        With `shared`, it is held together with other shared holders, but never with an exclusive one. Acquiring it
        raises `Timeout` after `timeout` seconds, and 0 tries once. If it was lost, releasing it raises `LockLost`.
        """
        caller, limit = self._caller.without_request_id(), SHARED if shared else None
        return AsyncLock(partial(locking.lock, caller, self._keeper, name, ttl, timeout, limit))

    def semaphore(self, name: str, limit: int, *, ttl: float = DEFAULT_TTL, timeout: float | None = None) -> AsyncLock:
        """Return a lock that at most `limit` holders have at once. All who use it must give the same limit."""
        caller = self._caller.without_request_id()
        return AsyncLock(partial(locking.semaphore, caller, self._keeper, name, limit, ttl, timeout))

    def barrier(self, name: str, parties: int, *, ttl: float = DEFAULT_TTL) -> AsyncBarrier:
        """Return a barrier for `parties` waiters. One whose process dies stops being counted in `ttl` seconds."""
        from statemachine.client.recipes.barriers import AsyncBarrier

        return AsyncBarrier(self._caller.without_request_id(), self._keeper, name, parties, ttl)

    def queue(self, name: str, *, ttl: float = DEFAULT_TTL) -> AsyncQueue:
        """Return a work queue. An item whose taker dies returns to it in `ttl` seconds."""
        from statemachine.client.recipes.queues import AsyncQueue

        return AsyncQueue(self._caller, self._keeper, name, ttl)

    async def queues(self) -> list[QueueInfo]:
        """Describe the work queues that have items, in the order of their names."""
        return await self._caller.read(queues.listing)

    def elect(
        self, name: str, hook: locking.ElectedHook, *, ttl: float = DEFAULT_TTL, value: str | None = None
    ) -> AbstractAsyncContextManager[None]:
        """Campaign for the lock `name` during the block, again after each loss, and run `hook` while holding it.

        Others can read `value`, such as this candidate's address, with `locks.inspect` and `locks.watch`.
        """
        return locking.elect(self._caller.without_request_id(), self._keeper, name, hook, ttl, value)

    async def map(
        self,
        function: Callable[..., T],
        /,
        *iterables: Iterable[Any],
        chunksize: int | None = None,
        progress: bool | None = None,
        ttl: float = MAP_TTL,
        **options: Unpack[MapOptions],
    ) -> AsyncGenerator[T, None]:
        """Run a function over inputs as a batch job, and yield its results in order as they come.

        The job is submitted when the first result is asked for. It is stopped when the generator is closed or dropped,
        and `ttl` seconds after this process has died. An exception of the function is raised here, with the task's
        traceback as its cause. `chunksize` is the number of inputs for each task, and `options` are fields of `Job`.
        """
        from statemachine.client.mapping.execution import Execution
        from statemachine.client.mapping.payload import Payload

        with contextlib.closing(Payload(function, iterables)) as payload:
            execution = Execution(self._caller, self._keeper, payload, chunksize, progress, ttl, options)
            await off_loop(payload.write)
            async with execution.running():
                while batch := await execution.next_batch():
                    for result in payload.results(batch):
                        yield result

    async def status(self) -> Status:
        """Return the health of the node that this client is connected to. This needs no quorum."""
        from statemachine.protocol.requests import cluster as requests

        return await self._caller.request(requests.GetStatus())

    async def problems(self) -> list[Problem]:
        """Return what needs attention, the worst first: lost tolerance, nodes that are down, and jobs in trouble."""
        from statemachine.client.api.problems import find_problems, has_quorum

        if not has_quorum(status := await self.status()):
            return find_problems(status, [], [])
        return find_problems(status, await self.nodes.list(), await self.jobs.list())

    async def check(self) -> Consistency:
        """Compare the managers' state digests at one log index."""
        from statemachine.protocol.requests import cluster as requests

        return await self._caller.request(requests.Check())

    def events(
        self,
        *,
        follow: bool = False,
        since: datetime.datetime | float | str | None = None,
        kind: str | None = None,
        subject: str | None = None,
    ) -> AsyncGenerator[Event, None]:
        """Yield the cluster's recent events, oldest first. With `follow`, also yield new ones as they happen.

        `since` is a time, or a duration before now such as "2h". `subject` is the name of a job, a node or a disk.
        """
        from statemachine.client.api import events

        return events.read(self._caller, follow, since, kind, subject)

    async def network(self, *, range: str | None = None, prefix: int | None = None) -> NetworkInfo:
        """Return the IP range for containers, and each node's subnet of it.

        If `range` or `prefix` is given, set it first. That is refused while a container is running.
        """
        from statemachine.model.containers import subnets

        if range is None and prefix is None:
            return await self._caller.read(subnets.describe)
        await self._caller.call(subnets.configure, range, prefix)
        with after_write():
            return await self._caller.read(subnets.describe)

    async def transfer_leadership(self, node: str | None = None) -> str:
        """Move leadership to `node`, or to any other manager. Returns the leader's name once it has moved."""
        from statemachine.protocol.requests import cluster as requests

        former = await self._leader()
        successor = await self._caller.request_change(requests.HandOver(node, former.id if former else None))
        with contextlib.suppress(Unavailable):
            if (leader := await self._leader()) and leader.id == successor:
                return leader.name
        raise OutcomeUnknown("the leader stepped down, but the chosen node has not been elected")

    async def save_snapshot(
        self,
        path: str | os.PathLike[str],
        *,
        passphrase: str | bytes | None = None,
        files: bool = True,
        on_missing_files: Callable[[list[str]], object] | None = None,
    ) -> int:
        """Write a backup of the current state, and return its size. It holds the CA's key and the secrets.

        It is encrypted with `passphrase`, which never leaves this process. Without one, it is encrypted with the
        manager's encryption key, if the manager has one. It includes the file store, unless `files` is false. If it
        lacks files of some jobs, `on_missing_files` is given their names. By default, files that no manager could give
        cause a `RuntimeWarning`. If `path` is an earlier backup, they raise `Conflict` instead, and that backup stays.
        """
        from statemachine.client.api import backups

        size, missing = await backups.save(self._caller, path, passphrase, with_files=bool(files))
        if missing and on_missing_files:
            on_missing_files(missing)
        elif missing and files:
            warnings.warn(backups.describe_missing(missing), RuntimeWarning, stacklevel=2)
        return size

    def _bind(self, api_class: type[Api]) -> Api:
        return api_class(self._caller)

    async def _leader(self) -> NodeInfo | None:
        return next((node for node in await self.nodes.list() if node.leader), None)


def connect_async(
    data_dir: str | os.PathLike[str] | None = None,
    *,
    credentials: str | os.PathLike[str] | Mapping[str, object] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> AsyncCluster:
    """Return an async client of the node in `data_dir`, or of the cluster that `credentials` are for.

    Credentials are a file's path, or its parsed JSON.
    The client connects on first use. A request waits through an election, for at most `timeout` seconds.
    """
    if not isinstance(data_dir, str | os.PathLike | None):
        raise Invalid("a data directory is given as a path")
    if not isinstance(credentials, str | os.PathLike | Mapping | None):
        raise Invalid("credentials are given as a path, or as the mapping that `json.loads` makes of their file")
    if data_dir is not None and credentials is not None:
        raise Invalid("give a data directory or credentials, not both")
    if data_dir is None and (credentials not in (None, "") or os.environ.get("RAFTCTL_CREDENTIALS")):
        from statemachine.client.rpc.user_gateways import UserGateways

        return AsyncCluster(Caller(UserGateways(credentials).connection, timeout, is_remote_user=True))
    directory = DataDirectory(data_dir)
    is_address = isinstance(data_dir, str) and _ADDRESS.fullmatch(data_dir) and not os.path.isdir(data_dir)
    if is_address or os.path.isfile(directory.path):
        raise Invalid(
            f"{data_dir or directory.path} is not a data directory.\n"
            "For a remote cluster, pass credentials= with the file that `raftctl user add` writes.",
            code="not_a_data_directory",
        )
    return AsyncCluster(local_caller(directory, timeout))


def local_caller(directory: DataDirectory, timeout: float) -> Caller:
    """Return a caller that connects to the Unix socket of the node in `directory`."""
    return Caller(lambda: Connection(partial(dial_and_greet, partial(dial_socket, directory))), timeout)


async def dial_socket(directory: DataDirectory) -> Link:
    """Dial the Unix socket of the node in `directory`."""
    try:
        return await unix.dial(directory.socket)
    except PermissionError:
        raise Denied(f"only the user who owns {directory.path} may use that node") from None
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
        directory.check_not_halted()
        raise Unavailable(f"no node is running in {directory.path}", code="node_not_running") from None

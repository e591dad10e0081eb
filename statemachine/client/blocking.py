"""The blocking client. Each method runs the async client's method on a background event loop, and waits for it."""

from __future__ import annotations

import contextlib
import datetime
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from statemachine.client.api.base import Api, LazyApi
from statemachine.client.api.kv import Kv
from statemachine.client.api.sessions import Held, Lost, Session, blocking_held
from statemachine.client.cluster import DEFAULT_TTL, MAP_TTL, AsyncCluster, connect_async
from statemachine.client.recipes.lock_objects import AsyncLock, Lock
from statemachine.client.recipes.locks import ElectedHook, check_not_lost
from statemachine.client.rpc.client import DEFAULT_TIMEOUT
from statemachine.client.sync import Blocking, entered, iterate
from statemachine.kernel.commands import Command, P, Query, T
from statemachine.kernel.public import public
from statemachine.kernel.tables import K, R, Table
from statemachine.model.kv.queues import QueueInfo
from statemachine.protocol.types import Consistency, Event, Status
from statemachine.runtime import shutdown
from statemachine.runtime.threads import ClosableLoopRunner, LoopThread

if TYPE_CHECKING:
    from statemachine.client.api.apps import Apps
    from statemachine.client.api.ca import Ca
    from statemachine.client.api.config import Config
    from statemachine.client.api.disks import Disks
    from statemachine.client.api.images import Images, Registry
    from statemachine.client.api.jobs import Jobs
    from statemachine.client.api.nodes import Nodes
    from statemachine.client.api.problems import Problem
    from statemachine.client.api.secrets import Secrets
    from statemachine.client.api.tables import RowChange
    from statemachine.client.api.users import Users
    from statemachine.client.jobspec.job import MapOptions
    from statemachine.client.recipes.barriers import Barrier
    from statemachine.client.recipes.lock_views import Locks
    from statemachine.client.recipes.queues import Queue
    from statemachine.model.containers.subnets import NetworkInfo


@public
class Cluster(Blocking[AsyncCluster]):
    """A blocking client of a cluster. Threads may share it, and it keeps working in a forked child."""

    _runner: ClosableLoopRunner

    jobs: LazyApi[Jobs] = LazyApi("api.jobs", "Jobs")
    locks: LazyApi[Locks] = LazyApi("recipes.lock_views", "Locks")
    disks: LazyApi[Disks] = LazyApi("api.disks", "Disks")
    nodes: LazyApi[Nodes] = LazyApi("api.nodes", "Nodes")
    registry: LazyApi[Registry] = LazyApi("api.images", "Registry")
    images: LazyApi[Images] = LazyApi("api.images", "Images")
    secrets: LazyApi[Secrets] = LazyApi("api.secrets", "Secrets")
    users: LazyApi[Users] = LazyApi("api.users", "Users")
    config: LazyApi[Config] = LazyApi("api.config", "Config")
    apps: LazyApi[Apps] = LazyApi("api.apps", "Apps")
    ca: LazyApi[Ca] = LazyApi("api.ca", "Ca")

    def __init__(self, runner: ClosableLoopRunner, inner: AsyncCluster) -> None:
        super().__init__(runner, inner)
        self.kv = Kv(runner, inner.kv)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the locks and sessions that are still held, and close the connection."""
        try:
            if self._runner.is_running:
                self._runner.run(self._inner.close)
        finally:
            self._runner.close()

    def options(self, *, timeout: float | None = None, request_id: str | None = None) -> Self:
        """Return a view of this client with another request timeout, or one that retries the write `request_id`."""
        return type(self)(self._runner, self._inner.options(timeout=timeout, request_id=request_id))

    def call(self, command: Command[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a command of the cluster's app on every replica, and return its result."""
        return self._runner.run(lambda: self._inner.call(command, *args, **kwargs))

    def query(self, query: Query[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a query of the cluster's app as a linearizable read, and return its result."""
        return self._runner.run(lambda: self._inner.query(query, *args, **kwargs))

    def watch(self, table: Table[K, R], *, after_revision: int | None = None) -> Generator[RowChange[K, R], None, None]:
        """Yield the rows of one of the app's tables as they are now, and then every change in order.

        With `after_revision`, yield only the changes after the one with that revision. The watch goes on through
        elections and lost connections, and raises `FellBehind` instead of leaving a gap.
        """
        return iterate(self._runner, self._inner.watch(table, after_revision=after_revision))

    def session(self, *, ttl: float = DEFAULT_TTL) -> AbstractContextManager[Session]:
        """Open a session that is renewed until the block ends. If this process dies, it expires in `ttl` seconds."""
        return self._session(ttl)

    def lock(self, name: str, *, ttl: float = DEFAULT_TTL, timeout: float | None = None, shared: bool = False) -> Lock:
        """Return a fair lock, to hold in a `with` block or between `acquire` and `release`. It is not re-entrant.

        With `shared`, it is held together with other shared holders, but never with an exclusive one. Acquiring it
        raises `Timeout` after `timeout` seconds, and 0 tries once. If it was lost, releasing it raises `LockLost`.
        """
        return Lock(partial(self._hold, self._inner.lock(name, ttl=ttl, timeout=timeout, shared=shared)))

    def semaphore(self, name: str, limit: int, *, ttl: float = DEFAULT_TTL, timeout: float | None = None) -> Lock:
        """Return a lock that at most `limit` holders have at once. All who use it must give the same limit."""
        return Lock(partial(self._hold, self._inner.semaphore(name, limit, ttl=ttl, timeout=timeout)))

    def barrier(self, name: str, parties: int, *, ttl: float = DEFAULT_TTL) -> Barrier:
        """Return a barrier for `parties` waiters. One whose process dies stops being counted in `ttl` seconds."""
        from statemachine.client.recipes.barriers import Barrier

        return Barrier(self._runner, self._inner.barrier(name, parties, ttl=ttl))

    def queue(self, name: str, *, ttl: float = DEFAULT_TTL) -> Queue:
        """Return a work queue. An item whose taker dies returns to it in `ttl` seconds."""
        from statemachine.client.recipes.queues import Queue

        return Queue(self._runner, self._inner.queue(name, ttl=ttl))

    def elect(
        self, name: str, hook: ElectedHook, *, ttl: float = DEFAULT_TTL, value: str | None = None
    ) -> AbstractContextManager[None]:
        """Campaign for the lock `name` during the block, again after each loss, and run `hook` while holding it.

        Others can read `value`, such as this candidate's address, with `locks.inspect` and `locks.watch`.
        """
        return entered(self._runner, self._inner.elect(name, hook, ttl=ttl, value=value))

    def map(
        self,
        function: Callable[..., T],
        /,
        *iterables: Iterable[Any],
        chunksize: int | None = None,
        progress: bool | None = None,
        ttl: float = MAP_TTL,
        **options: Unpack[MapOptions],
    ) -> Generator[T, None, None]:
        """Run a function over inputs as a batch job, and yield its results in order as they come.

        The job is submitted when the first result is asked for. It is stopped when the generator is closed or dropped,
        and `ttl` seconds after this process has died. An exception of the function is raised here, with the task's
        traceback as its cause. `chunksize` is the number of inputs for each task, and `options` are fields of `Job`.
        """
        from statemachine.client.mapping.execution import Execution
        from statemachine.client.mapping.payload import Payload

        # The iterables and the pickles run the program's own code, so they stay on its thread.
        with contextlib.closing(Payload(function, iterables)) as payload:
            execution = Execution(self._inner._caller, self._inner._keeper, payload, chunksize, progress, ttl, options)
            payload.write()
            with entered(self._runner, execution.running()):
                while batch := self._runner.run(execution.next_batch):
                    yield from payload.results(batch)

    @contextlib.contextmanager
    def _session(self, ttl: float) -> Iterator[Session]:
        with entered(self._runner, self._inner.session(ttl=ttl)) as session:
            yield Session(session._state, Lost(session._state))

    @contextlib.contextmanager
    def _hold(self, lock: AsyncLock) -> Iterator[Held]:
        with entered(self._runner, lock._attempt()) as held:
            yield blocking_held(held)
            if not sys.is_finalizing():  # The async check is skipped if the client was closed meanwhile.
                check_not_lost(held._state, held.name)

    def _bind(self, api_class: type[Blocking[Api]]) -> Blocking[Api]:
        return api_class(self._runner, getattr(self._inner, api_class.__name__.lower()))

    # `python -m tests.surface.blocking` writes the rest of this class from `AsyncCluster`.

    def compact(self) -> int:
        """Return once no manager's log holds an earlier command, with the log index of the last of those.

        Each manager takes a snapshot in turn, so all must be running. A large state may need a longer request timeout.
        """
        return self._runner.run(lambda: self._inner.compact())

    def queues(self) -> list[QueueInfo]:
        """Describe the work queues that have items, in the order of their names."""
        return self._runner.run(lambda: self._inner.queues())

    def status(self) -> Status:
        """Return the health of the node that this client is connected to. This needs no quorum."""
        return self._runner.run(lambda: self._inner.status())

    def problems(self) -> list[Problem]:
        """Return what needs attention, the worst first: lost tolerance, nodes that are down, and jobs in trouble."""
        return self._runner.run(lambda: self._inner.problems())

    def check(self) -> Consistency:
        """Compare the managers' state digests at one log index."""
        return self._runner.run(lambda: self._inner.check())

    def events(
        self,
        *,
        follow: bool = False,
        since: datetime.datetime | float | str | None = None,
        kind: str | None = None,
        subject: str | None = None,
    ) -> Generator[Event, None, None]:
        """Yield the cluster's recent events, oldest first. With `follow`, also yield new ones as they happen.

        `since` is a time, or a duration before now such as "2h". `subject` is the name of a job, a node or a disk.
        """
        return iterate(self._runner, self._inner.events(follow=follow, since=since, kind=kind, subject=subject))

    def network(self, *, range: str | None = None, prefix: int | None = None) -> NetworkInfo:
        """Return the IP range for containers, and each node's subnet of it.

        If `range` or `prefix` is given, set it first. That is refused while a container is running.
        """
        return self._runner.run(lambda: self._inner.network(range=range, prefix=prefix))

    def transfer_leadership(self, node: str | None = None) -> str:
        """Move leadership to `node`, or to any other manager. Returns the leader's name once it has moved."""
        return self._runner.run(lambda: self._inner.transfer_leadership(node))

    def save_snapshot(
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
        return self._runner.run(
            lambda: self._inner.save_snapshot(
                path, passphrase=passphrase, files=files, on_missing_files=on_missing_files
            )
        )


def connect(
    data_dir: str | os.PathLike[str] | None = None,
    *,
    credentials: str | os.PathLike[str] | Mapping[str, object] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Cluster:
    """Return a blocking client of the node in `data_dir`, or of the cluster that `credentials` are for.

    Credentials are a file's path, or its parsed JSON.
    The client connects on first use. A request waits through an election, for at most `timeout` seconds.
    """
    thread, inner = LoopThread(), connect_async(data_dir, credentials=credentials, timeout=timeout)
    thread.at_exit({shutdown.HOOKS: inner._keeper.close})
    return Cluster(thread, inner)

"""The blocking client. Each method runs the async client's method on a background event loop, and waits for it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Generator, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Self

from statemachine.client.api.base import Api, LazyApi
from statemachine.client.api.kv import AsyncKv
from statemachine.client.api.mirror import Mirror
from statemachine.client.api.sessions import Held, Lost, Session, blocking_held
from statemachine.client.api.watch import Watch
from statemachine.client.cluster import DEFAULT_TTL, AsyncCluster, connect_async
from statemachine.client.recipes.lock_objects import AsyncLock, Lock
from statemachine.client.recipes.locks import ElectedHook, check_not_lost
from statemachine.client.rpc.client import DEFAULT_TIMEOUT
from statemachine.client.sync import Blocking, blocking, blocking_iterator, entered, iterate
from statemachine.kernel.commands import Command, P, Query, T
from statemachine.kernel.public import public
from statemachine.kernel.tables import K, R, Table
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
    from statemachine.client.api.secrets import Secrets
    from statemachine.client.api.tables import RowChange
    from statemachine.client.api.users import Users
    from statemachine.client.recipes.barriers import Barrier
    from statemachine.client.recipes.lock_views import Locks
    from statemachine.client.recipes.queues import Queue


class Kv(Blocking[AsyncKv]):
    """The blocking form of `AsyncKv`."""

    put = blocking(AsyncKv.put)
    get = blocking(AsyncKv.get)
    delete = blocking(AsyncKv.delete)
    delete_prefix = blocking(AsyncKv.delete_prefix)
    increment = blocking(AsyncKv.increment)
    count = blocking(AsyncKv.count)
    revision = blocking(AsyncKv.revision)
    export_to = blocking(AsyncKv.export_to)
    import_from = blocking(AsyncKv.import_from)
    import_from_etcd = blocking(AsyncKv.import_from_etcd)
    transact = blocking(AsyncKv.transact)
    list = blocking(AsyncKv.list)

    def watch(
        self, prefix: str = "", *, after_revision: int | None = None, previous: bool = False, exact: bool = False
    ) -> Watch:
        """Return an iterator of the entries under `prefix`, then of every change. See `AsyncKv.watch`."""
        inner = self._inner.watch(prefix, after_revision=after_revision, previous=previous, exact=exact)
        return Watch(self._runner, inner)

    def mirror(self, prefix: str = "") -> Mirror:
        """Load the keys under `prefix`, and return a read-only mapping of them that stays up to date."""
        mirror = self._runner.run(lambda: self._inner.mirror(prefix))
        mirror._runner = self._runner
        return mirror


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

    status = blocking(AsyncCluster.status)
    check = blocking(AsyncCluster.check)
    compact = blocking(AsyncCluster.compact)
    events = blocking_iterator(AsyncCluster.events)
    queues = blocking(AsyncCluster.queues)
    network = blocking(AsyncCluster.network)
    transfer_leadership = blocking(AsyncCluster.transfer_leadership)
    save_snapshot = blocking(AsyncCluster.save_snapshot)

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

    @contextlib.contextmanager
    def session(self, *, ttl: float = DEFAULT_TTL) -> Iterator[Session]:
        """Open a session that is renewed until the block ends. If this process dies, it expires in `ttl` seconds."""
        with entered(self._runner, self._inner.session(ttl=ttl)) as session:
            yield Session(session._state, Lost(session._state))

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

    @contextlib.contextmanager
    def _hold(self, lock: AsyncLock) -> Iterator[Held]:
        with entered(self._runner, lock._attempt()) as held:
            yield blocking_held(held)
            if not sys.is_finalizing():  # The async check is skipped if the client was closed meanwhile.
                check_not_lost(held._state, held.name)

    def _bind(self, api_class: type[Blocking[Api]]) -> Blocking[Api]:
        return api_class(self._runner, getattr(self._inner, api_class.__name__.lower()))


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

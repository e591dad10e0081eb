"""The blocking client of a cluster. Each method is the async client's, run to its end."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Self

from statemachine.client.api.kv import AsyncKv
from statemachine.client.api.locks import ElectedHook, check_kept
from statemachine.client.api.mirror import Mirror
from statemachine.client.api.sessions import Held, Session, blocking_held, blocking_session
from statemachine.client.cluster import DEFAULT_TTL, AsyncCluster, connect_async
from statemachine.client.rpc.client import DEFAULT_TIMEOUT
from statemachine.client.sync import Blocking, blocking, blocking_iterator, entered
from statemachine.kernel.commands import Command, P, Query, T
from statemachine.kernel.public import public
from statemachine.runtime.threads import ClosableLoopRunner, LoopThread

if TYPE_CHECKING:
    from statemachine.client.api.config import Config
    from statemachine.client.api.disks import Disks
    from statemachine.client.api.images import Images, Registry
    from statemachine.client.api.jobs import Jobs
    from statemachine.client.api.nodes import Nodes
    from statemachine.client.api.secrets import Secrets
    from statemachine.client.api.users import Users


class Kv(Blocking[AsyncKv]):
    put = blocking(AsyncKv.put)
    get = blocking(AsyncKv.get)
    delete = blocking(AsyncKv.delete)
    transact = blocking(AsyncKv.transact)
    list = blocking(AsyncKv.list)
    watch = blocking_iterator(AsyncKv.watch)

    def mirror(self, prefix: str = "") -> Mirror:
        """A live, read-only mapping of the keys under `prefix` to their values, once it is loaded."""
        mirror = self._runner.run(lambda: self._inner.mirror(prefix))
        mirror._runner = self._runner
        return mirror


@public
class Cluster(Blocking[AsyncCluster]):
    """A client of a cluster. Threads may share it, and it goes on working in a forked child."""

    _runner: ClosableLoopRunner

    status = blocking(AsyncCluster.status)
    check = blocking(AsyncCluster.check)
    events = blocking_iterator(AsyncCluster.events)
    network = blocking(AsyncCluster.network)
    transfer_leadership = blocking(AsyncCluster.transfer_leadership)
    save_snapshot = blocking(AsyncCluster.save_snapshot)

    def __init__(self, runner: ClosableLoopRunner, inner: AsyncCluster) -> None:
        super().__init__(runner, inner)
        self.kv = Kv(runner, inner.kv)

    @property
    def jobs(self) -> Jobs:
        from statemachine.client.api.jobs import Jobs

        return Jobs(self._runner, self._inner.jobs)

    @property
    def disks(self) -> Disks:
        from statemachine.client.api.disks import Disks

        return Disks(self._runner, self._inner.disks)

    @property
    def nodes(self) -> Nodes:
        from statemachine.client.api.nodes import Nodes

        return Nodes(self._runner, self._inner.nodes)

    @property
    def registry(self) -> Registry:
        from statemachine.client.api.images import Registry

        return Registry(self._runner, self._inner.registry)

    @property
    def images(self) -> Images:
        from statemachine.client.api.images import Images

        return Images(self._runner, self._inner.images)

    @property
    def secrets(self) -> Secrets:
        from statemachine.client.api.secrets import Secrets

        return Secrets(self._runner, self._inner.secrets)

    @property
    def users(self) -> Users:
        from statemachine.client.api.users import Users

        return Users(self._runner, self._inner.users)

    @property
    def config(self) -> Config:
        from statemachine.client.api.config import Config

        return Config(self._runner, self._inner.config)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release whatever is still held, and hang up."""
        try:
            if self._runner.is_running:
                self._runner.run(self._inner.close)
        finally:
            self._runner.close()

    def options(self, *, timeout: float | None = None, request_id: str | None = None) -> Self:
        """This client, with another request timeout, or to repeat the one write that `request_id` came from."""
        return type(self)(self._runner, self._inner.options(timeout=timeout, request_id=request_id))

    def call(self, command: Command[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a command of the cluster's app on every replica, and return its result."""
        return self._runner.run(lambda: self._inner.call(command, *args, **kwargs))

    def query(self, query: Query[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a query of the cluster's app. It is linearizable."""
        return self._runner.run(lambda: self._inner.query(query, *args, **kwargs))

    @contextlib.contextmanager
    def session(self, *, ttl: float = DEFAULT_TTL) -> Iterator[Session]:
        """A session that renews itself until the block ends. If this process dies, it lapses after `ttl` seconds."""
        with entered(self._runner, self._inner.session(ttl=ttl)) as session:
            yield blocking_session(session)

    @contextlib.contextmanager
    def lock(self, name: str, *, ttl: float = DEFAULT_TTL, timeout: float | None = None) -> Iterator[Held]:
        """Wait in line for a lock, and hold it for the block. It is not re-entrant.

        Raises `Timeout` after `timeout` seconds; 0 tries once. Leaving a lock that was lost raises `LockLost`.
        """
        with entered(self._runner, self._inner.lock(name, ttl=ttl, timeout=timeout)) as held:
            yield blocking_held(held)
            check_kept(held._claim, name)  # Here too, because the client may have been closed.

    def elect(self, name: str, hook: ElectedHook, *, ttl: float = DEFAULT_TTL) -> AbstractContextManager[None]:
        """For the block, campaign for the lock `name`, again after each loss, and run `hook` while holding it."""
        return entered(self._runner, self._inner.elect(name, hook, ttl=ttl))


def connect(
    data_dir: str | os.PathLike[str] | None = None,
    *,
    credentials: str | os.PathLike[str] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Cluster:
    """A client of the node in `data_dir`, or of the cluster that a `credentials` file is for. It dials on first use.

    A request waits through an election, for at most `timeout` seconds.
    """
    return Cluster(LoopThread(), connect_async(data_dir, credentials=credentials, timeout=timeout))

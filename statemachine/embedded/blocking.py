"""`Replica`: an `AsyncReplica` on a thread of its own."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from typing import ParamSpec

from statemachine.client.api.nodes import Invite
from statemachine.client.blocking import Cluster
from statemachine.client.sync import entered, iterate
from statemachine.embedded.replica import AsyncReplica, Opening
from statemachine.kernel.public import public
from statemachine.kernel.tables import K, R, Table
from statemachine.kernel.views import View
from statemachine.replica.leader.shared_view import SharedView
from statemachine.replica.watch.table import RowChange
from statemachine.runtime.threads import LoopThread

P = ParamSpec("P")


def _opener(opener: Callable[P, Opening]) -> "staticmethod[P, Replica]":
    def open_(*args: P.args, **kwargs: P.kwargs) -> "Replica":
        opening, thread = opener(*args, **kwargs), LoopThread()
        try:
            return Replica(thread, thread.run(lambda: opening))
        except BaseException:
            thread.close()
            raise

    return staticmethod(functools.wraps(opener)(open_))


@public
class Replica(Cluster):
    """A manager in this process, and a client of its cluster. Threads may share it."""

    _inner: AsyncReplica

    bootstrap = _opener(AsyncReplica.bootstrap)
    join = _opener(AsyncReplica.join)
    open = _opener(AsyncReplica.open)
    start = _opener(AsyncReplica.start)

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def is_leader(self) -> bool:
        """It may be out of date the moment it is read. Work that needs a leader belongs in a hook."""
        return self._inner.is_leader

    def invite(self, *, ttl: float = 3600, uses: int = 1) -> Invite:
        """The `peer` and `code` with which another replica joins."""
        return self.nodes.invite(ttl=ttl, uses=uses)

    @contextlib.contextmanager
    def read(self, *, stale: bool = False) -> Iterator[View]:
        """The state at one moment, with every write that was acknowledged before. With `stale`, it asks nobody."""
        with entered(self._runner, self._inner.read(stale=stale)) as view:
            yield SharedView(view, self._runner)

    def watch(self, table: Table[K, R]) -> Generator[RowChange[K, R], None, None]:
        """A table's rows as they are now, then every change in order. Raises `FellBehind` in place of a gap."""
        return iterate(self._runner, self._inner.watch(table))

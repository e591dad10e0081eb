"""`Replica`, the blocking API of an embedded replica. It runs an `AsyncReplica` on a thread of its own."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec

from statemachine.client.api.nodes import Invite
from statemachine.client.blocking import Cluster
from statemachine.client.sync import entered
from statemachine.embedded.replica import AsyncReplica, Opening
from statemachine.kernel import View
from statemachine.kernel.public import public
from statemachine.replica.leader.shared_view import SharedView
from statemachine.runtime import shutdown
from statemachine.runtime.threads import LoopThread

P = ParamSpec("P")


def _opener(opener: Callable[P, Opening]) -> "staticmethod[P, Replica]":
    """Turn a method that opens an `AsyncReplica`, such as `join`, into a blocking one that returns a `Replica`."""

    def open_(*args: P.args, **kwargs: P.kwargs) -> "Replica":
        opening, thread = opener(*args, **kwargs), LoopThread()
        try:
            inner = thread.run(lambda: opening)
            thread.at_exit({shutdown.HOOKS: inner._keeper.close, shutdown.REPLICAS: inner.close})
            return Replica(thread, inner)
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
    def is_holder(self) -> bool:
        """Whether this process holds the replica now, and is not one of the other workers that use it."""
        return self._inner.is_holder

    @property
    def is_leader(self) -> bool:
        """Whether this replica leads. The answer can be out of date at once, so do a leader's work in a hook."""
        return self._inner.is_leader

    def invite(self, *, ttl: float = 3600, uses: int = 1) -> Invite:
        """Create an invitation, with the `peer` and `code` that another replica needs to join."""
        return self.nodes.invite(ttl=ttl, uses=uses)

    @contextlib.contextmanager
    def read(self, *, stale: bool = False) -> Iterator[View]:
        """Give a point-in-time view of the state that includes every write acknowledged before the call.

        With `stale`, the view is of whatever this replica has applied, and no other node is asked. Only the process
        that holds the replica has a view, so a service with several workers uses `query`.
        """
        with entered(self._runner, self._inner.read(stale=stale)) as view:
            yield SharedView(view, self._runner)

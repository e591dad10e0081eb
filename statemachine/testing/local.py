"""`LocalCluster`: a cluster in one process, for testing an app.

Its time is simulated, and passes only while a call is waiting or when `advance` is called.
"""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Self, TypeVar

from statemachine.client.api.sessions import SessionRenewer
from statemachine.embedded.blocking import Replica
from statemachine.kernel import App
from statemachine.kernel.errors import Invalid, Unavailable
from statemachine.kernel.public import public_in_testing
from statemachine.kernel.versions import stored
from statemachine.replica.member import Member
from statemachine.testing import determinism
from statemachine.testing.simulator.cluster import SimulatedCluster
from statemachine.testing.simulator.invariants import Invariants
from statemachine.testing.simulator.node import SimulatedNode
from statemachine.testing.tracebacks import ReplicaWithTracebacks, Tracebacks

T = TypeVar("T")

CALL_TIMEOUT = 3600.0
_ELECTION_TIMEOUT = 30.0


@public_in_testing
class LocalCluster:
    """A cluster of real replicas on simulated disks, links and clocks, for testing an app.

    A command that is not deterministic fails the test with `NotDeterministic`. If a command or a query raises an
    unexpected exception, that is the cause of the caller's `CommandFailed`, so its traceback is shown.
    """

    def __init__(self, app: App | None = None, *, size: int = 3, seed: int = 0) -> None:
        self._app, self._tracebacks = app, Tracebacks()
        self._cluster = SimulatedCluster(seed)
        self._cluster.apps = self._guarded(app)
        Invariants(self._cluster)
        self._cluster.form(size)
        self._nodes = {self._replica(node): node for node in self._cluster.nodes.values()}
        self.replicas = list(self._nodes)
        """One `Replica` for each node. A replica stays usable across crashes and restarts of its node."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self.check()
        finally:
            self._cluster.close()

    @property
    def leader(self) -> Replica:
        """The leader. Reading this advances time until there is a leader that can reach a majority."""
        self._cluster.await_(self._reachable_leader, _ELECTION_TIMEOUT)
        return next(replica for replica, node in self._nodes.items() if node is self._reachable_leader())

    @property
    def followers(self) -> list[Replica]:
        """Every replica except the leader."""
        leader = self.leader
        return [replica for replica in self.replicas if replica is not leader]

    def advance(self, seconds: float) -> None:
        """Let `seconds` of simulated time pass."""
        self._cluster.world.run(seconds)

    def partition(self, *replicas: Replica) -> None:
        """Cut the network between the given replicas and the others. The test's calls still reach every replica."""
        side = [self._nodes[replica].name for replica in replicas]
        self._cluster.network.cut(side, [name for name in self._cluster.nodes if name not in side])

    def heal(self) -> None:
        """End all partitions."""
        self._cluster.network.heal()

    def crash(self, replica: Replica) -> None:
        """Cut a replica's power, so that it loses its memory and everything that it had not synced to disk."""
        self._nodes[replica].crash()
        self.advance(0.01)

    def restart(self, replica: Replica, app: App | None = None) -> None:
        """Restart a replica, crashing it first if it is running. Pass `app` to upgrade it to another version."""
        node = self._nodes[replica]
        self.crash(replica)
        if app is not None:
            self._app, node.apps = app, self._guarded(app)
        node.start()
        self._cluster.world.run(5, lambda: node.halted or (node.member and node.member.version_gate.declared.is_set()))

    def upgrade(self, app: App, work: Callable[[Replica], object] = lambda _: None) -> None:
        """Upgrade to another version of the app as in production, one replica at a time, and check the result.

        `work` is called with each replica just after its upgrade, to call commands while the versions are mixed. The
        first replica starts from a snapshot, and the others from their logs. This returns once every table has been
        migrated. It raises the error of a replica that refuses the new code, or `Violated` if the states differ.
        """
        for replica in self._upgrade_each(app):
            work(replica)

    def _upgrade_each(self, app: App) -> Iterator[Replica]:
        """Upgrade the cluster, and yield each replica just after its upgrade."""
        for replica in (replicas := [*self.followers, self.leader]):
            node = self._nodes[replica]
            if replica is replicas[0] and (member := node.member):
                node.loop.run_work(partial(member.engine.compact_through, member.store.index), CALL_TIMEOUT)
            self.restart(replica, app)
            self._raise_if_halted()
            yield replica
            self.advance(1)
            self._raise_if_halted()
        self._cluster.await_(self._has_migrated, CALL_TIMEOUT)
        self._raise_if_halted()

    def check(self) -> None:
        """Check determinism by replaying the log under other hash seeds. Leaving the `with` block calls this too."""
        self.advance(0.01)
        if self._app is not None:
            disks = (node.disk for node in self._nodes.values())
            determinism.check_set_order(self._app, max(disks, key=lambda disk: disk.head.last_index))

    def _raise_if_halted(self) -> None:
        if halted := next((node.halted for node in self._nodes.values() if node.halted), None):
            raise halted

    def _has_migrated(self) -> bool:
        views = [node.member.store.view for node in self._nodes.values() if node.member]
        return not any(any(stored.unmigrated(view, table)) for view in views for table in stored.app_tables(view))

    def _guarded(self, app: App | None) -> tuple[App, ...]:
        if not isinstance(app, App | None):
            raise Invalid(f"{app!r} is not an App")
        if app is None:
            return ()
        return (self._tracebacks.recorded(determinism.guarded(app, self._cluster.world.errors.append)),)

    def _replica(self, node: SimulatedNode) -> Replica:
        caller = self._cluster.caller(node)
        renewer = SessionRenewer(caller, self._cluster.clients.time)
        return Replica(_Runner(self._cluster), ReplicaWithTracebacks(_Home(node), caller, renewer, self._tracebacks))

    def _reachable_leader(self) -> SimulatedNode | None:
        leader, blocked = self._cluster.leader(), self._cluster.network.blocked
        nodes = self._nodes.values()
        reached = sum(node.is_up and (leader.name, node.name) not in blocked for node in nodes) if leader else 0
        return leader if 2 * reached > len(self._nodes) else None


class _Runner:
    """Runs a blocking `Replica`'s calls on the simulated cluster's client loop, instead of on a thread."""

    is_running = True

    def __init__(self, cluster: SimulatedCluster) -> None:
        self._cluster = cluster

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        return self._cluster.clients.run_work(work, CALL_TIMEOUT)

    def close(self) -> None:
        """Do nothing, because the cluster owns the loop."""


class _Home:
    """Gives an `AsyncReplica` the member that is currently running on a simulated node."""

    def __init__(self, node: SimulatedNode) -> None:
        self._node = node

    def name(self) -> str:
        return self._node.name

    def member(self) -> Member:
        if self._node.member is None:
            raise self._node.halted or Unavailable(f"{self._node.name} is down", code="node_not_running")
        return self._node.member

    async def end(self) -> None:
        self._node.crash()

"""Raft's safety properties, checked after every step of every replica in a simulation."""

from collections.abc import Callable

from statemachine.kernel import SECOND
from statemachine.kernel.public import public_in_testing
from statemachine.replica.member import Member
from statemachine.runtime.concurrency import Signal
from statemachine.testing.simulator.cluster import SimulatedCluster
from statemachine.testing.simulator.node import SimulatedNode


@public_in_testing
class Violated(AssertionError):
    """The simulated cluster has broken one of its guarantees."""


class Invariants:
    """Watches every replica of a simulated cluster, and fails the run as soon as a safety property is broken.

    - A term has at most one leader.
    - A replica's applied index only grows, and all replicas have the same digest at the same index.
    - An entry is on a majority's disks before it is committed, and on a follower's before it is acknowledged.
    - The cluster clock never runs ahead of real time.
    """

    def __init__(self, cluster: SimulatedCluster) -> None:
        self._cluster = cluster
        self.digests: dict[int, str] = {}
        """The state's digest at each applied index."""
        self.leaders: dict[int, str] = {}
        """The name of each term's leader."""
        self.clock_allowance = 0.0
        """How many seconds the cluster clock may be ahead of real time, because of injected clock jumps."""
        self.last_jump = float("-inf")
        """The simulated time at which a node's monotonic clock last jumped."""
        cluster.observers.append(self._observe)

    def fail(self, message: str) -> None:
        """Record a violation, which the current `World.run` then raises."""
        self._cluster.world.errors.append(Violated(f"at {self._cluster.world.now:.3f}s: {message}"))

    def _observe(self, node: SimulatedNode, member: Member) -> None:
        applied, snapshot = member.store.index, node.disk.head.snapshot.index

        def on_apply() -> None:
            nonlocal applied
            if member.store.index > applied + 1:
                self._cluster.counts["snapshot installed"] += 1
            elif member.store.index <= applied:
                self.fail(f"{node.name} went back from index {applied} to {member.store.index}")
            applied = member.store.index
            self._check_state(node, member)

        def on_step() -> None:
            nonlocal snapshot
            if snapshot != (snapshot := node.disk.head.snapshot.index):
                self._cluster.counts["snapshot adopted"] += 1
            if member.engine.leading:
                self._check_leader(node, member)

        for signal, check in ((member.store.feed.applied, on_apply), (member.engine.stepped, on_step)):
            node.loop.create_task(_on_each_firing(signal, check, lambda: node.member is member))

    def _check_state(self, node: SimulatedNode, member: Member) -> None:
        index, state = member.store.index, member.store.state
        if index not in self.digests and member.engine.leader == member.engine.me:
            self._check_durable(member, index)
        if self.digests.setdefault(index, state.digest) != state.digest:
            self.fail(f"{node.name} has diverged at index {index}: some command is not deterministic")
        if state.clock / SECOND > self._cluster.world.now + self.clock_allowance:
            self.fail("the cluster clock has run ahead of real time")

    def _check_durable(self, member: Member, index: int) -> None:
        voters, term = member.engine.voters, member.engine.term_at(index)
        holders = [name for name in voters if self._cluster.disk_of(name).holds(index, term)]
        if 2 * len(holders) <= len(voters):
            self.fail(f"entry {index} was committed while only {holders} of {list(voters)} had it on disk")

    def _check_leader(self, leader: SimulatedNode, member: Member) -> None:
        term = member.engine.term
        if self.leaders.setdefault(term, leader.name) != leader.name:
            self.fail(f"{leader.name} and {self.leaders[term]} both lead term {term}")
        for name, match in member.engine.responsive().items():
            disk, expected = self._cluster.disk_of(name), member.engine.term_at(match)
            if disk.head.term <= term and expected is not None and not disk.holds(match, expected):
                self.fail(f"{leader.name} counts entry {match} as acknowledged by {name}, whose disk lacks it")


async def _on_each_firing(signal: Signal, check: Callable[[], None], alive: Callable[[], bool]) -> None:
    def is_over() -> bool:
        if alive():
            check()
        return not alive()

    await signal.wait(is_over)

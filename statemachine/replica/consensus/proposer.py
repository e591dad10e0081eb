"""The leader's queue of proposals. Those that arrive together are stamped once, and share one entry and one fsync."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from statemachine.kernel.batch import Call, Outcome, Proposal, unwrap
from statemachine.kernel.commands import MAX_COMMAND, Command, P, T
from statemachine.kernel.errors import Error, OutcomeUnknown, TooLarge, Unavailable
from statemachine.kernel.machine import MAX_ELAPSED
from statemachine.kernel.transaction import SECOND
from statemachine.model import costs
from statemachine.raft.engine import Engine
from statemachine.replica.consensus.fsm import Store
from statemachine.replica.consensus.version_gate import VersionGate
from statemachine.runtime.batch_queue import BatchQueue
from statemachine.runtime.concurrency import Signal, exact_clock, settle

MAX_QUEUED_BYTES = 32 * 2**20
_LONGEST_LINGER = 0.003
_ENTRY_BYTES = 2**20
"""An entry stops taking more proposals at this size."""
_CALL_OVERHEAD = 512
"""Added to each call's size, so that the same bounds also limit their number."""

_encode = msgspec.msgpack.Encoder().encode


class CommandSender(ABC):
    """Proposes single commands from inside a manager. A subclass says how a call gets to the leader's `Proposer`."""

    async def call(self, command: Command[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Propose a command once, and return its result or raise its error.

        The call has no request ID, so after `OutcomeUnknown` it may be retried only if it is safe to repeat.
        """
        return command.unpack_result(unwrap(await self.send(Call(command.name, command.pack(*args, **kwargs)))))

    @abstractmethod
    async def send(self, call: Call) -> Outcome:
        """Get an encoded call into the log, and return its outcome once it has been applied."""


class _Queued(NamedTuple):
    proposal: msgspec.Raw
    term: int
    outcomes: "asyncio.Future[list[Outcome]]"


class Proposer:
    def __init__(self, engine: Engine, store: Store, vocabulary: VersionGate, wall_clock: Callable[[], float]) -> None:
        self._engine, self._store, self.wall_clock = engine, store, wall_clock
        self._vocabulary = vocabulary
        self._loop, self._now = asyncio.get_running_loop(), exact_clock()
        self._queue: BatchQueue[_Queued] = BatchQueue(_ENTRY_BYTES, costs.ENTRY)
        self._arrived = asyncio.Event()
        self._grown = Signal()
        self._expected = 0, 0.0
        """How many proposals the last entry answered, and until when their senders' next are waited for."""
        self._stamp = 0, 0
        """The term and the monotonic microsecond of the last entry."""
        self.on_commit: list[Callable[[float], None]] = []
        """Told how many seconds each entry took, from being appended until it was applied."""
        self.clock = 0
        """The cluster clock once that entry is applied."""

    @property
    def idle_time(self) -> float | None:
        """Seconds since this term's last entry, which the next will add to the cluster clock."""
        term, stamped = self._stamp
        return self._now() - stamped / SECOND if term == self._engine.term else None

    def submit(self, proposal: Proposal, term: int) -> "asyncio.Future[list[Outcome]]":
        """Queue a proposal, for `term` only. `Unavailable` means that it never reached the log."""
        return self._enqueue(proposal, sum(self._check(proposal, term)), term)

    async def submit_in_parts(self, proposal: Proposal, term: int) -> list[Outcome]:
        """As `submit`, but calls that are too much work for one entry go in several, with others' writes in between."""
        each_cost = self._check(proposal, term)
        if (total := sum(each_cost)) <= costs.ENTRY:
            return await self._enqueue(proposal, total, term)
        outcomes: list[Outcome] = []
        parts: BatchQueue[Call] = BatchQueue(MAX_COMMAND, costs.ENTRY)
        for call, cost in zip(proposal.calls, each_cost, strict=True):
            parts.put(call, 0, cost)
        while calls := parts.take():
            try:
                outcomes += await self.submit(replace(proposal, calls=calls), term)
            except Error as error:
                if not outcomes:
                    raise
                raise OutcomeUnknown(f"only some of the calls were applied: {error}") from None
        return outcomes

    def _check(self, proposal: Proposal, term: int) -> list[int]:
        """Returns what each call costs."""
        if not self._leads(term):
            raise Unavailable("this node is not the leader")
        view, check = self._store.view, self._vocabulary.check
        return [costs.of_call(view, call.command, check(call)) for call in proposal.calls]

    def _enqueue(self, proposal: Proposal, cost: int, term: int) -> "asyncio.Future[list[Outcome]]":
        encoded = _encode(proposal)
        if len(encoded) > MAX_COMMAND + 4096:
            raise TooLarge("the request is over the limit of 8 MiB")
        size = len(encoded) + _CALL_OVERHEAD * len(proposal.calls)
        if self._queue and self._queue.queued_bytes + size > MAX_QUEUED_BYTES:
            raise Unavailable("the leader is overloaded: its queue of writes is at the limit of 32 MiB")
        queued = _Queued(msgspec.Raw(encoded), term, self._loop.create_future())
        self._queue.put(queued, size, cost)
        self._arrived.set()
        self._grown.fire()
        return queued.outcomes

    async def run(self) -> None:
        engine = self._engine
        while True:
            await self._arrived.wait()
            await self._await_companions()
            await engine.stepped.until(lambda: engine.has_room or not engine.leading)
            if taken := self._queue.take(self._is_still_wanted):
                # A `Batch`, with its proposals encoded already.
                payload = _encode((self.wall_clock(), self._elapsed(), [queued.proposal for queued in taken]))
                entry = engine.append(payload)
                entry.add_done_callback(partial(_distribute, taken))
                entry.add_done_callback(partial(self._note_commit, len(taken), self._now()))
            if not self._queue:
                self._arrived.clear()

    async def _await_companions(self) -> None:
        """Senders that were answered together tend to come back together. A lone one never waits."""
        count, until = self._expected
        if len(self._queue) < count and (timeout := until - self._now()) > 0:
            await self._grown.until(lambda: len(self._queue) >= count, timeout)
        self._expected = 0, 0.0

    def _note_commit(self, proposals: int, appended_at: float, entry: "asyncio.Future[object]") -> None:
        if not entry.exception():
            took = self._now() - appended_at
            self._expected = proposals, self._now() + min(2 * took, _LONGEST_LINGER)
            for observe in self.on_commit:
                observe(took)

    def _leads(self, term: int) -> bool:
        return self._engine.leading and self._engine.term == term

    def _is_still_wanted(self, queued: _Queued) -> bool:
        """Return whether a queued proposal should go in the log. One from an earlier term is failed here."""
        if not self._leads(queued.term):
            settle(queued.outcomes, Unavailable("the leader stepped down"))
        return not queued.outcomes.done()

    def _elapsed(self) -> int:
        (term, before), now = self._stamp, int(self._now() * SECOND)
        self._stamp = self._engine.term, now
        if term != self._engine.term:
            self.clock, before = self._store.view.clock, now
        elapsed = min(now - before, MAX_ELAPSED)
        self.clock += elapsed
        return elapsed


class TermProposer(CommandSender):
    """Proposes commands on the leader itself. Each takes effect in the given term or not at all."""

    def __init__(self, proposer: Proposer, term: int) -> None:
        self._proposer, self.term = proposer, term

    async def send(self, call: Call) -> Outcome:
        return (await self._proposer.submit(Proposal([call]), self.term))[0]


def _distribute(taken: list[_Queued], entry: "asyncio.Future[list[list[Outcome]]]") -> None:
    error = entry.exception()
    for position, queued in enumerate(taken):
        settle(queued.outcomes, error if isinstance(error, Exception) else entry.result()[position])

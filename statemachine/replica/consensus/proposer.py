"""The leader's queue of proposals, which turns them into log entries.

Proposals that arrive together share one entry, and so one fsync. Each entry is stamped with the leader's wall time and
with the monotonic time since the previous entry, which advances the cluster clock. An entry is limited in bytes and in
the estimated time to apply it. A proposal is tied to a term, and is refused if that term ends before it is logged.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from statemachine.kernel import SECOND, costs
from statemachine.kernel.batch import Call, Outcome, Proposal, unwrap
from statemachine.kernel.commands import MAX_COMMAND, Command, P, T
from statemachine.kernel.errors import Error, OutcomeUnknown, TooLarge, Unavailable
from statemachine.kernel.machine import MAX_ELAPSED
from statemachine.model.cluster import nodes, upgrades
from statemachine.raft.engine import Engine
from statemachine.replica.consensus.dry_runs import DryRuns
from statemachine.replica.consensus.fsm import Store
from statemachine.runtime.batch_queue import BatchQueue
from statemachine.runtime.concurrency import Signal, exact_clock, settle
from statemachine.runtime.pacing import Pacer

MAX_QUEUED_BYTES = 32 * 2**20
_LONGEST_LINGER = 0.003
"""The most seconds for which the leader waits for more proposals to fill an entry."""
_ENTRY_BYTES = 2**20
"""The size in bytes at which a log entry stops taking more proposals."""
_CALL_OVERHEAD = 512
"""Bytes that are added to each call's size, so that the limits on bytes also limit the number of calls."""

CallCheck = Callable[[Call], tuple[Command[..., Any], object]]
"""A function that returns a call's command and arguments, or raises if some manager could not apply the call."""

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
    """Queues proposals on the leader, and appends them to the log in batches."""

    def __init__(self, engine: Engine, store: Store, check_call: CallCheck, wall_clock: Callable[[], float]) -> None:
        self._engine, self._store, self.wall_clock = engine, store, wall_clock
        self._check_call, self._dry_runs, self._pacer = check_call, DryRuns(store), Pacer()
        self._dry_run_order = asyncio.Lock()
        """Keeps a short batch of a user's commands from overtaking one that has paused between its dry runs."""
        self._loop, self._now = asyncio.get_running_loop(), exact_clock()
        self._queue: BatchQueue[_Queued] = BatchQueue(_ENTRY_BYTES, costs.ENTRY)
        self._arrived = Signal()
        self._expected_proposals = 0, 0.0
        """The number of proposals in the last entry, and the time until which to wait for as many for the next."""
        self._last_stamp = 0, 0
        """The term of the last entry, and the monotonic time in microseconds at which it was stamped."""
        self.on_commit: list[Callable[[float], None]] = []
        """Callbacks that are given the seconds that each entry took, from being appended until it was applied."""
        self.clock = 0
        """What the cluster clock will be once the last stamped entry has been applied."""

    @property
    def idle_time(self) -> float | None:
        """Seconds since the last entry was stamped, or None if there has been no entry in this term."""
        term, stamped = self._last_stamp
        return self._now() - stamped / SECOND if term == self._engine.term else None

    def own_caller(self) -> str | None:
        """Return `tx.caller` for the commands of this node's hooks. There is none until every manager is upgraded."""
        view = self._store.view
        return f"node:{nodes.name_of(view, self._engine.me)}" if upgrades.is_done(view) else None

    def submit(self, proposal: Proposal, term: int) -> "asyncio.Future[list[Outcome]]":
        """Queue a proposal for `term` only, and return a future of its outcomes.

        `Unavailable` means it was not logged.
        """
        cost = sum(self._check(proposal, term))
        for call in self._users_calls(proposal):
            self._dry_runs.check(call, self.wall_clock(), proposal.caller)
        return self._enqueue(proposal, cost, term)

    async def submit_in_parts(self, proposal: Proposal, term: int) -> list[Outcome]:
        """Submit a proposal and return its outcomes, splitting it if it is too much work for one entry.

        Other clients' writes may be applied between the parts.
        """
        each_cost = self._check(proposal, term)
        if users_calls := self._users_calls(proposal):
            async with self._dry_run_order:
                for call in users_calls:
                    await self._pacer.pause()  # A batch has hundreds of calls, and each may be due for a dry run.
                    self._dry_runs.check(call, self.wall_clock(), proposal.caller)
        if (total := sum(each_cost)) <= costs.ENTRY:
            return await self._enqueue(proposal, total, term)
        outcomes: list[Outcome] = []
        parts: BatchQueue[Call] = BatchQueue(MAX_COMMAND, costs.ENTRY)
        for call, cost in zip(proposal.calls, each_cost, strict=True):
            parts.put(call, 0, cost)
        while calls := parts.take():
            try:
                part = replace(proposal, calls=calls)
                outcomes += await self._enqueue(part, sum(self._check(part, term)), term)
            except Error as error:
                if not outcomes:
                    raise
                raise OutcomeUnknown(f"only some of the calls were applied: {error}") from None
        return outcomes

    def _check(self, proposal: Proposal, term: int) -> list[int]:
        """Refuse a proposal that this node may not log, and otherwise return the estimated cost of each call."""
        self._require_leading(term)
        view, check = self._store.view, self._check_call
        return [costs.of_call(view, *check(call)) for call in proposal.calls]

    def _require_leading(self, term: int) -> None:
        if not self._leads(term):
            raise Unavailable("this node is not the leader")

    def _users_calls(self, proposal: Proposal) -> list[Call]:
        commands = self._store.user_commands
        return [call for call in proposal.calls if call.command in commands] if commands else []

    def _enqueue(self, proposal: Proposal, cost: int, term: int) -> "asyncio.Future[list[Outcome]]":
        self._require_leading(term)
        encoded = _encode(proposal)
        if len(encoded) > MAX_COMMAND + 4096:
            raise TooLarge("the request is over the limit of 8 MiB")
        size = len(encoded) + _CALL_OVERHEAD * len(proposal.calls)
        if self._queue and self._queue.queued_bytes + size > MAX_QUEUED_BYTES:
            raise Unavailable(
                "the leader is overloaded: its queue of writes is at the limit of 32 MiB", code="write_queue_full"
            )
        queued = _Queued(msgspec.Raw(encoded), term, self._loop.create_future())
        self._queue.put(queued, size, cost)
        self._arrived.fire()
        return queued.outcomes

    async def run(self) -> None:
        """Append queued proposals to the log, as fast as the engine has room for them."""
        engine = self._engine
        while await self._arrived.until(lambda: self._queue):
            await self._wait_to_fill_batch()
            await engine.stepped.until(lambda: engine.has_room or not engine.leading)
            if taken := self._queue.take(self._is_still_wanted):
                # A `Batch`, with its proposals encoded already.
                payload = _encode((self.wall_clock(), self._stamp_entry(), [queued.proposal for queued in taken]))
                entry = engine.append(payload)
                entry.add_done_callback(partial(_distribute, taken))
                entry.add_done_callback(partial(self._note_commit, len(taken), self._now()))

    async def _wait_to_fill_batch(self) -> None:
        """If the last entry held several proposals, wait up to 3 ms for as many to fill the next entry.

        Clients that were answered together tend to write again together. A lone writer never waits.
        """
        count, until = self._expected_proposals
        if len(self._queue) < count and (timeout := until - self._now()) > 0:
            await self._arrived.until(lambda: len(self._queue) >= count, timeout)
        self._expected_proposals = 0, 0.0

    def _note_commit(self, proposals: int, appended_at: float, entry: "asyncio.Future[object]") -> None:
        if not entry.exception():
            took = self._now() - appended_at
            self._expected_proposals = proposals, self._now() + min(2 * took, _LONGEST_LINGER)
            for observe in self.on_commit:
                observe(took)

    def _leads(self, term: int) -> bool:
        return self._engine.leading and self._engine.term == term

    def _is_still_wanted(self, queued: _Queued) -> bool:
        """Return whether a queued proposal should go in the log. One from an earlier term is failed here."""
        if not self._leads(queued.term):
            settle(queued.outcomes, Unavailable("the leader stepped down"))
        return not queued.outcomes.done()

    def _stamp_entry(self) -> int:
        """Record that an entry is being stamped now, and return the microseconds that it adds to the cluster clock."""
        (term, before), now = self._last_stamp, int(self._now() * SECOND)
        self._last_stamp = self._engine.term, now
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
        return (await self._proposer.submit(Proposal([call], caller=self._proposer.own_caller()), self.term))[0]


def _distribute(taken: list[_Queued], entry: "asyncio.Future[list[list[Outcome]]]") -> None:
    error = entry.exception()
    for position, queued in enumerate(taken):
        settle(queued.outcomes, error if isinstance(error, Exception) else entry.result()[position])

"""Sends commands so that each takes effect at most once, however often it has to be sent.

Calls wait in one queue, and a few lanes each send one batch at a time. The cluster sees each lane as a client with its
own ID. A lane numbers its calls, the cluster deduplicates them by client and number, and each batch acknowledges the
results of the one before, so that the cluster can forget them.

A call has a `request_id` exactly while an attempt at it may have taken effect. A call that times out with one raises
`OutcomeUnknown`, and a call without one raises `Unavailable`, which promises that nothing changed.

A call that failed has changed nothing. So if the cluster has forgotten why it failed, it is sent again under a new
number, behind the calls that wait. It then succeeds, or its caller gets an error with its own class and code.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from statemachine.client.rpc.connection import Connection, pauses
from statemachine.client.rpc.leader_link import LeaderLink
from statemachine.kernel import errors
from statemachine.kernel.batch import Call, Outcome, Proposal, unwrap
from statemachine.kernel.dedup import CLIENT_TTL, NO_REASON, open_client
from statemachine.kernel.errors import ClientLapsed, Error, OutcomeUnknown, Rejected, Unavailable
from statemachine.protocol.requests import store as store_requests
from statemachine.protocol.rpc import ask
from statemachine.runtime.batch_queue import BatchQueue
from statemachine.runtime.concurrency import settle
from transports import timeouts

MAX_LANES = 2
_BATCH_CALLS = 512
_BATCH_BYTES = 2**20
_TIMER_GRAIN = 0.005
_BUSY_PAUSE = 0.05
_LAPSED, _NO_ROOM = errors.number_of(ClientLapsed), errors.number_of(Unavailable)


@dataclass(slots=True, eq=False)
class _Pending:
    """A call that is waiting for its result."""

    call: Call
    timeout: float
    deadline: float
    outcome: "asyncio.Future[Outcome]"
    request_id: str | None = None
    """The call's request ID. It is set only while an attempt may have taken effect or may still do so."""
    may_be_repeated: bool = False
    """Whether the user has been given the request ID, and may therefore retry the call."""
    is_extended: bool = False
    """Whether the deadline has been moved, because it passed while this process was suspended."""


@dataclass
class _Lane:
    """A client ID under which one batch at a time is sent, with the last sequence number that it used."""

    client: str | None = None
    sequence: int = 0
    last_used: float = 0


class Writer:
    """Batches a connection's commands, and resends them until they are answered or time out."""

    def __init__(self, connection: Connection, nonce: Callable[[], str]) -> None:
        self._connection, self._nonce = connection, nonce
        self._leader_link = LeaderLink(connection)
        self._queue: BatchQueue[_Pending] = BatchQueue(_BATCH_BYTES, _BATCH_CALLS)
        self._idle = [_Lane() for _ in range(MAX_LANES)]
        self._starting = False
        self._cause = ""
        self._loop = asyncio.get_running_loop()
        self._unanswered: dict[_Pending, None] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    async def write(self, call: Call, timeout: float) -> bytes:
        """Queue a call, and return its packed result, or raise its error."""
        loop = self._loop
        pending = _Pending(call, timeout, loop.time() + timeout, loop.create_future())
        if self._idle and not self._starting:
            self._start_lane()
        self._queue.put(pending, len(pending.call.arguments))
        self._unanswered[pending] = None
        if pending.deadline < self._timer_at:
            self._set_timer(pending.deadline)
        try:
            return unwrap(await pending.outcome)
        finally:
            del self._unanswered[pending]

    def close(self) -> None:
        """Fail every call that is still queued."""
        self._set_timer(math.inf)
        while batch := self._queue.take():
            for pending in batch:
                self._give_up(pending, "the client was closed")

    def _set_timer(self, moment: float) -> None:
        """Set the timer that fails overdue calls. All calls share it, as a timer would cost more than a call does."""
        if self._timer:
            self._timer.cancel()
        self._timer_at = moment
        self._timer = self._loop.call_at(moment, self._end_overdue) if moment < math.inf else None

    def _end_overdue(self) -> None:
        now = max(self._loop.time(), self._timer_at)
        for pending in self._unanswered:
            if not pending.is_extended and (more := timeouts.extension(pending.timeout, now - pending.deadline)):
                pending.deadline, pending.is_extended = now + more, True
            elif pending.deadline <= now:
                self._give_up(pending, f"gave up after {pending.timeout:g}s")
        soonest = min((each.deadline for each in self._unanswered if each.deadline > now), default=math.inf)
        self._set_timer(max(soonest, now + _TIMER_GRAIN))

    def _give_up(self, pending: _Pending, why: str) -> None:
        cause = f"{why}: {self._cause or 'the cluster does not answer'}"
        if pending.request_id is None:
            settle(pending.outcome, Unavailable(cause))
        elif not pending.outcome.done():
            pending.may_be_repeated = True
            message = f"{cause}. The write may or may not have taken effect."
            settle(pending.outcome, OutcomeUnknown(message, pending.request_id))

    def _start_lane(self) -> None:
        self._connection.spawn(self._drive)
        self._starting = True

    async def _drive(self) -> None:
        if not self._starting:  # The loop has eager tasks, and the call that needs this lane is yet to be queued.
            await asyncio.sleep(0)
        lane, self._starting = self._idle.pop(), False
        try:
            while batch := self._queue.take(lambda pending: not pending.outcome.done()):
                if self._queue and self._idle and not self._starting:
                    self._start_lane()
                await self._send_batch(lane, batch)
        finally:
            self._idle.append(lane)

    async def _send_batch(self, lane: _Lane, batch: list[_Pending]) -> None:
        last = max(batch, key=attrgetter("deadline"))
        try:
            async with timeouts.Limit(last.timeout, last.deadline + 0.01):
                await self._send(lane, batch)
        except TimeoutError:
            for pending in batch:
                self._give_up(pending, f"gave up after {pending.timeout:g}s")
        except asyncio.CancelledError:
            for pending in batch:
                self._give_up(pending, "the client was closed")
            raise
        except Error as refusal:
            _refuse(batch, refusal)
        finally:
            if any(pending.request_id or pending.may_be_repeated for pending in batch):
                lane.client = None  # Its results stay unacknowledged, so that a retry by request ID finds them.

    async def _send(self, lane: _Lane, batch: list[_Pending]) -> None:
        loop = asyncio.get_running_loop()
        if lane.client is None or loop.time() - lane.last_used > CLIENT_TTL / 2:
            lane.client, lane.sequence = await self._open_client(), 0
        lane.last_used, acknowledged = loop.time(), lane.sequence
        for lane.sequence, pending in enumerate(batch, acknowledged + 1):
            pending.call.sequence = lane.sequence
        client = lane.client
        try:
            await self._deliver(lane, client, acknowledged, batch)
        except Rejected:  # One call can get a whole batch refused. Send each alone, for its own answer.
            for pending in batch:
                try:
                    await self._deliver(lane, client, acknowledged, [pending])
                except Rejected as refusal:
                    _refuse([pending], refusal)

    async def _deliver(self, lane: _Lane, client: str, acknowledged: int, batch: list[_Pending]) -> None:
        for pause in pauses():
            waiting = [pending for pending in batch if not pending.outcome.done()]
            if not waiting or await self._attempt(lane, client, acknowledged, waiting):
                return
            await self._await_leader(pause)

    async def _attempt(self, lane: _Lane, client: str, acknowledged: int, waiting: list[_Pending]) -> bool:
        """Send a batch once, and return whether it was answered."""
        fresh = [pending for pending in waiting if pending.request_id is None]
        try:
            channel = await self._leader_link.channel()
            if any(pending.outcome.done() for pending in fresh):  # Its caller has been told that nothing changed.
                return False
            for pending in fresh:
                pending.request_id = f"{client}/{pending.call.sequence}"
            proposal = Proposal([pending.call for pending in waiting], client, acknowledged)
            outcomes = await ask(channel, store_requests.Submit(proposal))
        except Error as error:
            if not isinstance(error, OutcomeUnknown):
                for pending in fresh:
                    pending.request_id = None
            if not isinstance(error, OutcomeUnknown | Unavailable):
                raise
            self._cause = str(error)
            return False
        self._cause = ""
        for pending, outcome in zip(waiting, outcomes, strict=True):
            if outcome[0] == _LAPSED and pending not in fresh:
                settle(pending.outcome, _in_doubt(pending, outcome[1].decode()))
                continue
            pending.request_id = None
            if outcome[0] == _LAPSED:
                lane.client = None
            if outcome[0] in (_LAPSED, _NO_ROOM) or outcome[1] == NO_REASON:
                self._queue.put(pending, len(pending.call.arguments))
            else:
                settle(pending.outcome, outcome)
        if all(code == _NO_ROOM for code, _ in outcomes):  # The cluster is busy, and sending at once would not help.
            self._cause = outcomes[0][1].decode(errors="replace")
            await asyncio.sleep(_BUSY_PAUSE)
        return True

    async def _open_client(self) -> str:
        """Register a new client ID with the cluster, and return it."""
        request = store_requests.Submit(Proposal([Call(open_client.name, open_client.pack(self._nonce()))]))
        for pause in pauses():
            try:
                (outcome,) = await ask(await self._connection.channel(), request)
                break
            except (Unavailable, OutcomeUnknown) as error:
                self._cause = str(error)
            await self._await_leader(pause)
        return open_client.unpack_result(unwrap(outcome))

    async def _await_leader(self, pause: float) -> None:
        """Wait for a leader by sending reads, so that a timeout during the wait leaves no write in doubt."""
        await asyncio.sleep(pause)
        for next_pause in pauses():
            try:
                await ask(await self._connection.channel(), store_requests.Barrier())
                return
            except (Unavailable, OutcomeUnknown) as error:
                self._cause = str(error)
            await asyncio.sleep(next_pause)


def _refuse(batch: list[_Pending], refusal: Error) -> None:
    for pending in batch:
        settle(pending.outcome, refusal if pending.request_id is None else _in_doubt(pending, refusal))


def _in_doubt(pending: _Pending, cause: object) -> OutcomeUnknown:
    return OutcomeUnknown(f"an earlier attempt may have taken effect, and now {cause}", pending.request_id)

"""Barriers, at which sessions wait until a given number of them have arrived.

The last arrival lets them all pass in one command, which leaves the barrier empty for its next round. A session that
ends or withdraws before that is no longer counted.
"""

from msgspec.structs import replace

from statemachine.kernel import App, Record, Transaction, costs
from statemachine.kernel.errors import Conflict, Invalid, LockLost
from statemachine.model.kv import locks
from statemachine.model.texts import quoted

app = App("raftctl.barriers")

MAX_PARTIES = 1000
EXPIRED_MESSAGE = "the session that waited at the barrier has expired, so the others may have passed"


class Round(Record):
    """A barrier that has waiters. `number` is the ticket of the round's first arrival."""

    number: int
    parties: int
    arrived: int = 0


class Arrival(Record):
    """A session that has arrived at a barrier. It has passed unless `round` is still that barrier's round."""

    barrier: str
    round: int
    ticket: int


rounds = app.table("rounds", Round)
arrivals = app.table("arrivals", Arrival)
by_round = arrivals.index("round", lambda arrival: arrival.round)


def check_parties(parties: object) -> None:
    if type(parties) is not int or not 1 <= parties <= MAX_PARTIES:
        raise Invalid(f"a barrier is for 1 to {MAX_PARTIES} parties")


@costs.estimate(
    lambda view, call: (
        80 + (20 * it.parties if (it := view.get(rounds, call.name)) and it.arrived + 1 == it.parties else 0)
    )
)
@app.command(name="arrive", role="writer")
def arrive(tx: Transaction, name: str, session: str, ttl: int, wait: bool, parties: int) -> int | None:
    """Begin a session that waits at a barrier. Return a token if it is the last to arrive, or else None.

    If it is not the last and `wait` is false, raise `Conflict` instead.
    """
    locks.check_name(name, "barrier")
    check_parties(parties)
    ticket = locks.begin_waiting(tx, session, ttl)
    current = tx.delete(rounds, name) or Round(ticket, parties)
    if current.parties != parties:
        raise Conflict(
            f"the barrier {quoted(name)} is waiting for {current.parties} parties, not {parties}", code="limit_differs"
        )
    tx.put(arrivals, session, Arrival(name, current.number, ticket))
    if current.arrived + 1 < parties:
        if not wait:
            raise Conflict(f"only {current.arrived} of {parties} parties are waiting", code="lock_not_free")
        tx.put(rounds, name, replace(current, arrived=current.arrived + 1))
        return None
    for waiter, arrival in tx.find(by_round, current.number):
        locks.end_waiting(tx, waiter, arrival.ticket)
    return locks.token_of(tx, session)


@costs.estimate(30)
@app.command(name="withdraw", role="writer", quota=False)
def withdraw(tx: Transaction, session: str) -> bool:
    """Stop counting a waiter whose time is up, and return whether it has passed the barrier already.

    Raise `LockLost` if its session has expired, as the answer is then no longer known.
    """
    if tx.get(arrivals, session) is None:
        raise LockLost(EXPIRED_MESSAGE)
    leave(tx, session)
    return locks.token_of(tx, session) is not None


def leave(tx: Transaction, session: str) -> None:
    """Remove a session from its barrier, if it has one."""
    arrival = tx.delete(arrivals, session)
    if arrival and (current := tx.get(rounds, arrival.barrier)) and current.number == arrival.round:
        if current.arrived == 1:
            tx.delete(rounds, arrival.barrier)
        else:
            tx.put(rounds, arrival.barrier, replace(current, arrived=current.arrived - 1))

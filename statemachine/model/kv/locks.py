"""Fair locks with fencing tokens.

Each contender is a session, which waits in a queue and holds the lock until it ends.
"""

from msgspec.structs import replace

from statemachine.kernel import App, AsyncLeadership, Record, Transaction, View, costs
from statemachine.kernel.errors import Conflict, Invalid, LockLost
from statemachine.model.cluster import record as cluster
from statemachine.model.kv import sessions

app = App("raftctl.locks")

MAX_NAME = 4 * 2**10
ON_HOLD_MESSAGE = "it is held back after a restore or recovery"
_GRANTS_AT_ONCE = 256


class Contender(Record):
    """A session's place in the queue for a lock. `ticket` orders the queue."""

    lock: str
    ticket: int
    token: int | None = None
    """The fencing token, which is set once the session holds the lock."""


class Grant(Record):
    """Identifies one grant of a lock, so that a write can be made conditional on its still being held."""

    session: str
    token: int


contenders = app.table("contenders", Contender)
"""The sessions that hold or wait for a lock, keyed by session ID."""
in_line = contenders.index("line", lambda contender: (contender.lock, contender.ticket))


def check_name(lock: object) -> None:
    if not isinstance(lock, str) or not 0 < len(lock.encode(errors="replace")) <= MAX_NAME:
        raise Invalid("a lock's name must be a string of 1 byte to 4 KiB")


@costs.estimate(50)
@app.command(name="acquire", role="writer")
def acquire(tx: Transaction, lock: str, session: str, ttl: int, wait: bool) -> int | None:
    """Begin a session and queue it for a lock. Return its fencing token if it gets the lock at once, or else None.

    If the lock is not free and `wait` is false, raise `Conflict` instead.
    """
    check_name(lock)
    sessions.begin(tx, session, ttl)
    sessions.check_ttl(ttl)
    tx.put(contenders, session, Contender(lock, tx.next_token()))
    granted = _grant_next(tx, lock)
    if granted and granted.session == session:
        return granted.token
    if not wait:
        raise Conflict(ON_HOLD_MESSAGE if cluster.is_on_hold(tx) else "another holds it")
    return None


@app.query(name="is_held_back")
def is_on_hold(view: View) -> bool:
    """Return whether all grants of locks are delayed, as they are for a time after a restore or a recovery."""
    return cluster.is_on_hold(view)


def leave(tx: Transaction, session: str) -> None:
    """Remove a session from its lock's queue, and grant the lock to the next session if it is now free."""
    if contender := tx.delete(contenders, session):
        _grant_next(tx, contender.lock)


def check_held(view: View, grant: Grant | None) -> None:
    """Raise `LockLost` if `grant` is given and no longer holds its lock."""
    if grant is not None:
        contender = view.get(contenders, grant.session)
        if contender is None or contender.token != grant.token:
            raise LockLost(f"the lock with token {grant.token} is no longer held")


@app.command(name="end_hold", quota=False)
def end_hold(tx: Transaction) -> None:
    """Grant a batch of the locks that were delayed by a restore, and clear the hold once none is left."""
    if cluster.is_on_hold(tx):
        return
    start: tuple[str, ...] = ()
    granted = 0
    while first := next(tx.find(in_line, start=start), None):
        granted += _grant_next(tx, first[1].lock) is not None
        if granted == _GRANTS_AT_ONCE:
            return
        start = (first[1].lock + "\0",)
    cluster.put(tx, replace(cluster.get(tx), hold_until=0))


@app.while_leader
async def end_holds(leader: AsyncLeadership) -> None:
    """Propose `end_hold` when the hold after a restore or a recovery has run out."""
    async for _ in leader.deadlines(cluster.by_hold):
        await leader.call(end_hold)


def _grant_next(tx: Transaction, lock: str) -> Grant | None:
    first = next(tx.find(in_line, lock), None)
    if first is None or first[1].token is not None or cluster.is_on_hold(tx):
        return None
    grant = Grant(first[0], tx.next_token())
    tx.put(contenders, grant.session, replace(first[1], token=grant.token))
    return grant

"""Work queues, whose items are delivered at least once, and to one taker at a time.

A taker is a session, which waits in line and then holds one item. The item stays in the queue until the taker calls
`finish`. If the session ends first, the item is ready again in its old place. The oldest ready item always goes to the
taker that has waited longest.

A restore ends every session, but a taker from before it may still be at work. So no item is delivered during the hold
that follows, just as no lock is granted.
"""

from itertools import islice

import msgspec
from msgspec.structs import replace

from statemachine.kernel import App, AsyncLeadership, Record, Steps, Transaction, View, costs
from statemachine.kernel.errors import Conflict, LockLost, TooLarge
from statemachine.kernel.public import public
from statemachine.kernel.views import is_full
from statemachine.model.cluster import record as cluster
from statemachine.model.kv import locks
from statemachine.model.texts import quoted

app = App("raftctl.queues")

MAX_VALUE = 2**20
_DELIVERIES_AT_ONCE = 128
_CLEARED_AT_ONCE, _CLEARED_BYTES = 500, 4 * 2**20


class Item(Record):
    """An item's place in its queue, and the number of times that it has been delivered."""

    queue: str
    attempts: int = 0
    is_taken: bool = False


class Payload(Record):
    """An item's value, which has a row of its own so that a delivery does not write it again."""

    value: bytes


class Taker(Record):
    """A session that waits for an item of a queue, or holds the one numbered `item`."""

    queue: str
    ticket: int
    item: int | None = None


class Backlog(Record):
    """Marks a queue that has both ready items and waiting takers, and says when to deliver to them."""

    due: int


@public
class QueueInfo(msgspec.Struct, frozen=True):
    """A queue's numbers of items that are ready and that are taken, and the bytes of all of their values."""

    name: str
    ready: int
    taken: int
    size: int


items = app.table("items", Item, key=int)
"""The items of all queues, keyed by a number that grows with each `put`."""
ready = items.index("ready", lambda item: None if item.is_taken else item.queue)
payloads = app.table("payloads", Payload, key=int)
takers = app.table("takers", Taker)
waiting = takers.index("waiting", lambda taker: (taker.queue, taker.ticket) if taker.item is None else None)
backlogs = app.table("backlogs", Backlog)
by_due = backlogs.index("due", lambda backlog: backlog.due)


@costs.estimate(lambda _, call: 80 + len(call.value) // 500)
@app.command(name="put", role="writer")
def put(tx: Transaction, name: str, value: bytes) -> None:
    """Add an item to the end of a queue."""
    locks.check_upgraded(tx)
    locks.check_name(name, "queue")
    if len(value) > MAX_VALUE:
        raise TooLarge(f"a queue's item may take 1 MiB, and this one takes {len(value)} bytes")
    tx.put(items, number := tx.next_token(), Item(name))
    tx.put(payloads, number, Payload(value))
    _deliver(tx, name, 1)


@costs.estimate(120)
@app.command(name="take", role="writer", quota=False)  # A full cluster must let its queues be emptied.
def take(tx: Transaction, name: str, session: str, ttl: int, wait: bool) -> int | None:
    """Begin a session that waits for an item. Return its fencing token if it gets one at once, or else None.

    If it gets none and `wait` is false, raise `Conflict` instead.
    """
    locks.check_name(name, "queue")
    tx.put(takers, session, Taker(name, locks.begin_waiting(tx, session, ttl)))
    _deliver(tx, name, 1)
    token = locks.token_of(tx, session)
    if token is None and not wait:
        raise Conflict(locks.ON_HOLD_MESSAGE if cluster.is_on_hold(tx) else "no item is ready", code="lock_not_free")
    if token is None and is_full(tx):
        raise TooLarge(f"the cluster's state is at its quota, so no taker may wait for the queue {quoted(name)}")
    return token


@app.query(name="taken", role="writer")
def taken(view: View, session: str) -> tuple[bytes, int] | None:
    """Return the value of the item that a session holds and the number of this attempt, or None if it holds none."""
    taker = view.get(takers, session)
    if taker is None or taker.item is None:
        return None
    item, payload = view.get(items, taker.item), view.get(payloads, taker.item)
    assert item is not None and payload is not None
    return payload.value, item.attempts


@costs.estimate(50)
@app.command(name="finish", role="writer", quota=False)
def finish(tx: Transaction, session: str) -> None:
    """Remove the item that a session holds. Raise `LockLost` if it has gone back to its queue."""
    taker = tx.delete(takers, session)
    if taker is None or taker.item is None:
        raise LockLost("the item went back to its queue before it was finished, so another may have taken it")
    tx.delete(items, taker.item)
    tx.delete(payloads, taker.item)


@costs.estimate(20 * _CLEARED_AT_ONCE)
@app.command(name="clear", role="writer", quota=False)
def clear(tx: Transaction, name: str, up_to: int | None = None) -> tuple[int, int]:
    """Remove a batch of a queue's ready items, of those numbered at most `up_to`. By default, that is all of them.

    Return how many were removed, and the `up_to` for the next batch, so that a busy queue is not cleared for ever.
    """
    locks.check_upgraded(tx)
    up_to, removed, size = up_to or tx.next_token(), 0, 0
    for number, _ in list(islice(tx.find(ready, name), _CLEARED_AT_ONCE)):
        if number > up_to or size >= _CLEARED_BYTES:
            break
        tx.delete(items, number)
        payload = tx.delete(payloads, number)
        assert payload is not None
        removed, size = removed + 1, size + len(payload.value)
    return removed, up_to


@app.long_query(name="count", role="writer")
def count(view: View, name: str) -> Steps[int]:
    """Return the number of a queue's items that are ready to be taken."""
    total = 0
    for _ in view.find(ready, name):
        total += 1
        yield
    return total


@app.long_query(name="listing", role="reader")
def listing(view: View) -> Steps[list[QueueInfo]]:
    """Describe the queues that have items, in the order of their names."""
    found: dict[str, QueueInfo] = {}
    for (_, item), payload in zip(view.items(items), view.values(payloads), strict=True):
        old = found.get(item.queue) or QueueInfo(item.queue, 0, 0, 0)
        counts = old.ready + (not item.is_taken), old.taken + item.is_taken
        found[item.queue] = QueueInfo(item.queue, *counts, old.size + len(payload.value))
        yield
    return [found[name] for name in sorted(found)]


def uncount_attempt(tx: Transaction, session: str) -> None:
    """Take back the attempt that was counted when a session was given its item, if it has one."""
    taker = tx.get(takers, session)
    if taker and taker.item is not None and (item := tx.get(items, taker.item)):
        tx.put(items, taker.item, replace(item, attempts=item.attempts - 1))


def leave(tx: Transaction, session: str) -> None:
    """Remove a session from its queue's takers, if it is one, and make its unfinished item ready again."""
    taker = tx.delete(takers, session)
    if taker and taker.item is not None and (item := tx.get(items, taker.item)):
        tx.put(items, taker.item, replace(item, is_taken=False))
        _deliver(tx, taker.queue, 1)


@app.command(name="deliver_more", quota=False)
def deliver_more(tx: Transaction, name: str) -> None:
    """Deliver a batch of the items that were held back after a restore."""
    _deliver(tx, name, _DELIVERIES_AT_ONCE)


@app.while_leader
async def continue_deliveries(leader: AsyncLeadership) -> None:
    """Propose `deliver_more` for each queue whose backlog is due."""
    async for due in leader.deadlines(by_due):
        await leader.call(deliver_more, due[0])


def _deliver(tx: Transaction, name: str, most: int) -> None:
    """Give at most `most` ready items to waiting takers, and record a backlog if more could be given."""
    most = 0 if cluster.is_on_hold(tx) else most
    pairs = list(islice(zip(tx.find(waiting, name), tx.find(ready, name), strict=False), most + 1))
    for (session, taker), (number, item) in pairs[:most]:
        tx.put(items, number, replace(item, attempts=item.attempts + 1, is_taken=True))
        tx.put(takers, session, replace(taker, item=number))
        locks.end_waiting(tx, session, taker.ticket)
    if len(pairs) > most:
        tx.put(backlogs, name, Backlog(max(tx.clock, cluster.get(tx).hold_until)))
    else:
        tx.delete(backlogs, name)

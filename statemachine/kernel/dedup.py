"""Deduplicates retried commands, so that each takes effect at most once.

A client gets an ID from `open_client`, and numbers its calls. The outcome of each call is stored until the client
acknowledges it, and a retry is answered with that outcome. A client that has been idle for `CLIENT_TTL` expires. Its
later calls are refused and not run, because they could be retries of calls that have been forgotten.

Only the built-in class of a failed call's error is stored. Its message, and an app's own class, may differ between
replicas, so they are kept in memory.
"""

from collections.abc import Callable

from statemachine.kernel import costs
from statemachine.kernel.app import App
from statemachine.kernel.batch import Call, Outcome, Proposal, failure
from statemachine.kernel.encoding.records import Record
from statemachine.kernel.errors import OK, ClientLapsed, Unavailable
from statemachine.kernel.hooks import AsyncLeadership
from statemachine.kernel.transaction import SECOND, Transaction, put_unchecked

app = App("raftctl.requests")

CLIENT_TTL = 300
"""The seconds without a request after which a client expires."""
MAX_KEPT_BYTES = 4 * 2**20
"""The limit on the size of one client's stored results. At the limit, it must acknowledge some before new calls."""

_EXPIRED = failure(ClientLapsed("the cluster no longer remembers this request"))
_FULL = failure(Unavailable("too many results are waiting for this client", code="too_many_results"))
_MAX_REASONS = 1024
NO_REASON = b"an earlier attempt at this request failed and changed nothing, and its reason is no longer known"


class Client(Record):
    """A client's expiry time, its last acknowledged sequence number, and the outcomes of its later calls."""

    deadline: int
    acknowledged: int = 0
    results: tuple[tuple[int, Outcome], ...] = ()


clients = app.table("clients", Client)
by_deadline = clients.index("deadline", lambda client: client.deadline)


@costs.estimate(20)
@app.command(name="open_client", role="writer", quota=False)
def open_client(tx: Transaction, nonce: str) -> str:
    """Register a client, and return its ID.

    The ID includes a new token, so that a late duplicate of this command cannot revive a client that has expired.
    """
    name = f"{nonce[:32]}-{tx.next_token()}"
    tx.put(clients, name, Client(_deadline(tx)))
    return name


@app.command(name="expire")
def expire(tx: Transaction, due: tuple[str, ...]) -> None:
    """Forget those of the `due` clients whose deadlines have passed."""
    for name in due:
        if (client := tx.get(clients, name)) and client.deadline <= tx.clock:
            tx.delete(clients, name)


@app.while_leader
async def expire_clients(leader: AsyncLeadership) -> None:
    async for due in leader.deadlines(by_deadline):
        await leader.call(expire, due)


def keep_until(tx: Transaction, name: str, deadline: int) -> None:
    """Set when a client expires if it stays idle, which is never sooner than `CLIENT_TTL` from now."""
    if client := tx.get(clients, name):
        tx.put(clients, name, Client(max(deadline, _deadline(tx)), client.acknowledged, client.results))


def apply_once(tx: Transaction, name: str, proposal: Proposal, run: Callable[[Call], Outcome]) -> list[Outcome]:
    """Run the calls of a client's proposal that are new, and answer the others with their stored outcomes."""
    client = tx.get(clients, name)
    if client is None:
        return [_EXPIRED] * len(proposal.calls)
    acknowledged = max(client.acknowledged, proposal.acknowledged)
    kept = {sequence: outcome for sequence, outcome in client.results if sequence > acknowledged}
    size = sum(len(payload) + 16 for _, payload in kept.values())
    outcomes, reasons = [], tx._state.reasons
    for sequence, (code, _) in client.results if reasons else ():
        if code != OK and sequence <= acknowledged:
            reasons.pop((name, sequence), None)
    for call in proposal.calls:
        if call.sequence <= acknowledged:
            outcome = _EXPIRED
        elif call.sequence in kept:
            code, result = kept[call.sequence]
            outcome = code, result if code == OK else reasons.get((name, call.sequence), NO_REASON)
        elif size >= MAX_KEPT_BYTES:
            outcome = _FULL
        else:
            outcome = code, result = run(call)
            if code != OK:  # The message may differ between replicas, as a record's repr does in an upgrade.
                _keep_reason(reasons, (name, call.sequence), result)
                result = b""
            kept[call.sequence] = code, result
            size += len(result) + 16
        outcomes.append(outcome)
    put_unchecked(tx, clients, name, Client(max(client.deadline, _deadline(tx)), acknowledged, tuple(kept.items())))
    return outcomes


def _keep_reason(reasons: dict[tuple[str, int], bytes], request: tuple[str, int], message: bytes) -> None:
    reasons[request] = message
    if len(reasons) > _MAX_REASONS:
        del reasons[next(iter(reasons))]


def _deadline(tx: Transaction) -> int:
    """Return a client's new expiry time, rounded up to a second so that a busy client seldom moves in the index."""
    return (tx.clock // SECOND + 1 + CLIENT_TTL) * SECOND

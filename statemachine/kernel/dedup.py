"""Request IDs: a result is kept until its client acknowledges it or lapses, so that a retry takes effect once."""

from collections.abc import Callable

from statemachine.kernel.app import App
from statemachine.kernel.batch import Call, Outcome, Proposal, failure
from statemachine.kernel.errors import OK, ClientLapsed, Unavailable
from statemachine.kernel.hooks import AsyncLeadership
from statemachine.kernel.records import Record
from statemachine.kernel.transaction import SECOND, Transaction

app = App("raftctl.requests")

CLIENT_TTL = 300
"""Seconds without a request after which a client lapses."""
MAX_KEPT_BYTES = 4 * 2**20
"""Once a client's kept results reach this, its further calls wait for it to acknowledge them."""

_LAPSED = failure(ClientLapsed("the cluster no longer remembers this request"))
_FULL = failure(Unavailable("too many results are waiting for this client"))
_MAX_REASONS = 1024
_NO_REASON = b"an earlier attempt at this request failed and changed nothing, and its reason is no longer known"


class Client(Record):
    deadline: int
    acknowledged: int = 0
    results: tuple[tuple[int, Outcome], ...] = ()


clients = app.table("clients", Client)
by_deadline = clients.index("deadline", lambda client: client.deadline)


@app.command(name="open_client", role="writer", quota=False)
def open_client(tx: Transaction, nonce: str) -> str:
    """A new client's ID. The token keeps a late duplicate of this command from reviving one that has lapsed."""
    name = f"{nonce[:32]}-{tx.next_token()}"
    tx.put(clients, name, Client(_deadline(tx)))
    return name


@app.command(name="expire")
def expire(tx: Transaction, due: tuple[str, ...]) -> None:
    for name in due:
        if (client := tx.get(clients, name)) and client.deadline <= tx.clock:
            tx.delete(clients, name)


@app.while_leader
async def expire_clients(leader: AsyncLeadership) -> None:
    async for due in leader.deadlines(by_deadline):
        await leader.call(expire, due)


def apply_once(tx: Transaction, name: str, proposal: Proposal, run: Callable[[Call], Outcome]) -> list[Outcome]:
    """Run the calls that are new, and answer the others from memory."""
    client = tx.get(clients, name)
    if client is None:
        return [_LAPSED] * len(proposal.calls)
    acknowledged = max(client.acknowledged, proposal.acknowledged)
    kept = {sequence: outcome for sequence, outcome in client.results if sequence > acknowledged}
    size = sum(len(payload) + 16 for _, payload in kept.values())
    outcomes, reasons = [], tx._state.reasons
    for call in proposal.calls:
        if call.sequence <= acknowledged:
            outcome = _LAPSED
        elif call.sequence in kept:
            code, result = kept[call.sequence]
            outcome = code, result if code == OK else reasons.get((name, call.sequence), _NO_REASON)
        elif size >= MAX_KEPT_BYTES:
            outcome = _FULL
        else:
            outcome = code, result = run(call)
            if code != OK:  # Its words may differ between replicas, as a record's repr does in an upgrade.
                _keep_reason(reasons, (name, call.sequence), result)
                result = b""
            kept[call.sequence] = code, result
            size += len(result) + 16
        outcomes.append(outcome)
    tx.put(clients, name, Client(_deadline(tx), acknowledged, tuple(kept.items())))
    return outcomes


def _keep_reason(reasons: dict[tuple[str, int], bytes], request: tuple[str, int], words: bytes) -> None:
    reasons[request] = words
    if len(reasons) > _MAX_REASONS:
        del reasons[next(iter(reasons))]


def _deadline(tx: Transaction) -> int:
    """In whole seconds, so that a busy client's place in the index seldom moves."""
    return (tx.clock // SECOND + 1 + CLIENT_TTL) * SECOND

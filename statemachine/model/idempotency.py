"""Idempotency keys, with which a caller of the HTTP API repeats a request without repeating its effect.

The first use of a key opens a client, as `kernel/dedup.py` describes. Every attempt at the request sends its commands
as that client and with the same sequence numbers, so each takes effect once, even if an attempt dies halfway or two
run at once on different managers. The first attempt that ends stores its response, and later ones are given that.
"""

from msgspec.structs import replace

from statemachine.kernel import App, Record, Transaction, dedup
from statemachine.kernel.errors import Conflict, Invalid, NotFound, TooLarge
from statemachine.kernel.hooks import AsyncLeadership
from statemachine.kernel.transaction import SECOND

app = App("raftctl.idempotency")

KEY_TTL = 3600
"""The seconds for which a key is remembered after its first use."""
MAX_RESPONSE = 16 * 2**10
MAX_BYTES = 64 * 2**20
"""The limit on the size of all keys and their responses."""
_MAX_DIGEST = 64
_KEY_OVERHEAD = 400


class Response(Record):
    """An HTTP response with a JSON body."""

    status: int
    body: bytes
    etag: str | None = None

    @property
    def size(self) -> int:
        return len(self.body) + len(self.etag or "")


class KeyedRequest(Record):
    """A request that has a key: a digest of it, the client that sends its commands, and its response if it has one."""

    fingerprint: str
    client: str
    deadline: int
    response: Response | None = None


class Usage(Record):
    """The number of bytes that count against `MAX_BYTES`."""

    size: int = 0


requests = app.table("requests", KeyedRequest)
"""The requests, by their caller and their key's digest."""
by_deadline = requests.index("deadline", lambda request: request.deadline)
usage = app.table("usage", Usage)


@app.command(name="claim", role="writer")
def claim(tx: Transaction, key: str, fingerprint: str, nonce: str) -> KeyedRequest:
    """Return the caller's request with this key, and record it first if the key is new."""
    if max(len(key), len(fingerprint)) > _MAX_DIGEST:
        raise Invalid("an idempotency key and its request are given as digests")
    if known := tx.get(requests, _row(tx, key)):
        if known.fingerprint != fingerprint:
            raise Conflict("this idempotency key has been used for another request", code="idempotency_key_reused")
        return known
    if _add_usage(tx, _KEY_OVERHEAD) > MAX_BYTES:
        raise TooLarge("the cluster remembers too many idempotency keys. Try again later", code="too_many_requests")
    request = KeyedRequest(fingerprint, dedup.open_client(tx, nonce), tx.clock + KEY_TTL * SECOND)
    dedup.keep_until(tx, request.client, request.deadline)
    tx.put(requests, _row(tx, key), request)
    return request


@app.command(name="finish", role="writer")
def finish(tx: Transaction, key: str, response: Response) -> Response:
    """Store a request's response unless it has one, and return the response that it then has."""
    if (request := tx.get(requests, _row(tx, key))) is None:
        raise NotFound("the idempotency key has expired")
    if request.response:
        return request.response
    if response.size > MAX_RESPONSE or _add_usage(tx, response.size) > MAX_BYTES:
        raise TooLarge("there is no room for the response")
    dedup.keep_until(tx, request.client, 0)
    tx.put(requests, _row(tx, key), replace(request, response=response))
    return response


@app.command(name="expire", quota=False)
def expire(tx: Transaction, due: tuple[str, ...]) -> None:
    """Forget those of the `due` requests whose deadlines have passed."""
    for row in due:
        if (request := tx.get(requests, row)) and request.deadline <= tx.clock:
            tx.delete(requests, row)
            _add_usage(tx, -_KEY_OVERHEAD - (request.response.size if request.response else 0))


@app.while_leader
async def expire_keys(leader: AsyncLeadership) -> None:
    async for due in leader.deadlines(by_deadline):
        await leader.call(expire, due)


def _row(tx: Transaction, key: str) -> str:
    return f"{tx.caller}/{key}"


def _add_usage(tx: Transaction, more: int) -> int:
    size = (tx.get(usage, "") or Usage()).size + more
    tx.put(usage, "", Usage(size))
    return size

"""Large inputs, as content-addressed chunks that are collected when nothing refers to them."""

from collections.abc import Iterable
from hashlib import sha256

from statemachine.kernel.app import App
from statemachine.kernel.errors import NotFound, TooLarge
from statemachine.kernel.hooks import AsyncLeadership
from statemachine.kernel.records import Record
from statemachine.kernel.transaction import SECOND, Transaction
from statemachine.kernel.views import View

app = App("raftctl.blobs")

MAX_CHUNK = 512 * 2**10
GRACE = 600 * SECOND
"""How long a chunk waits for its first, or next, reference."""


class Chunk(Record):
    data: bytes


class Usage(Record):
    """Apart from the chunk, so that counting a reference does not hash the data again."""

    references: int = 0
    deadline: int | None = None


chunks = app.table("chunks", Chunk)
usage = app.table("usage", Usage)
by_deadline = usage.index("deadline", lambda use: use.deadline)


@app.command
def write(tx: Transaction, data: bytes) -> str:
    """Store a chunk, and return its address."""
    if len(data) > MAX_CHUNK:
        raise TooLarge(f"a chunk of {len(data)} bytes is over the limit of {MAX_CHUNK}")
    address = sha256(data).hexdigest()
    use = tx.get(usage, address)
    if use is None:
        tx.put(chunks, address, Chunk(data))
    _count(tx, address, use.references if use else 0)
    return address


@app.query
def read(view: View, address: str) -> bytes:
    if (chunk := view.get(chunks, address)) is None:
        raise _missing(address)
    return chunk.data


def retain(tx: Transaction, addresses: Iterable[str]) -> None:
    for address in addresses:
        if (use := tx.get(usage, address)) is None:
            raise _missing(address)
        _count(tx, address, use.references + 1)


def release(tx: Transaction, addresses: Iterable[str]) -> None:
    for address in addresses:
        if use := tx.get(usage, address):
            _count(tx, address, use.references - 1)


@app.command
def collect(tx: Transaction, due: tuple[str, ...]) -> None:
    for address in due:
        if (use := tx.get(usage, address)) and use.deadline is not None and use.deadline <= tx.clock:
            tx.delete(usage, address)
            tx.delete(chunks, address)


@app.while_leader
async def collect_chunks(leader: AsyncLeadership) -> None:
    async for due in leader.deadlines(by_deadline):
        await leader.call(collect, due)


def _count(tx: Transaction, address: str, references: int) -> None:
    tx.put(usage, address, Usage(references) if references > 0 else Usage(deadline=tx.clock + GRACE))


def _missing(address: str) -> NotFound:
    return NotFound(f"chunk {address[:12]} was never uploaded, or has been collected")

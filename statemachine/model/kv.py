"""Keys and values."""

from statemachine.kernel.app import App
from statemachine.kernel.errors import Conflict, Invalid, TooLarge
from statemachine.kernel.records import Record
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View

app = App("raftctl.kv")

MAX_KEY = 4 * 2**10
MAX_VALUE = 2**20
_PAGE_ENTRIES = 1000
_PAGE_BYTES = 2**20


class Entry(Record):
    """A key with its value. `revision` is that of the write which last set it."""

    key: str
    value: bytes
    revision: int


class Stored(Record):
    value: bytes
    revision: int


entries = app.table("entries", Stored)


def check_limits(key: str, value: bytes = b"") -> None:
    if not key:
        raise Invalid("a key cannot be empty")
    if len(key.encode(errors="replace")) > MAX_KEY:
        raise TooLarge("the key is over the limit of 4 KiB")
    if len(value) > MAX_VALUE:
        raise TooLarge("the value is over the limit of 1 MiB")


@app.command
def put(tx: Transaction, key: str, value: bytes, if_revision: int | None = None) -> int:
    check_limits(key, value)
    _check_revision(tx, key, if_revision)
    revision = tx.next_token()
    tx.put(entries, key, Stored(value, revision))
    return revision


@app.command
def delete(tx: Transaction, key: str, if_revision: int | None = None) -> bool:
    _check_revision(tx, key, if_revision)
    return tx.delete(entries, key) is not None


@app.query
def get(view: View, key: str) -> Entry | None:
    stored = view.get(entries, key)
    return Entry(key, stored.value, stored.revision) if stored else None


@app.query
def page(view: View, prefix: str, start: str) -> tuple[list[Entry], str | None]:
    """Some entries under `prefix`, from `start` on, and the key at which the next page starts."""
    found: list[Entry] = []
    size = 0
    for key, stored in view.items(entries, max(prefix, start)):
        if not key.startswith(prefix):
            break
        if len(found) >= _PAGE_ENTRIES or size >= _PAGE_BYTES:
            return found, key
        found.append(Entry(key, stored.value, stored.revision))
        size += len(key) + len(stored.value)
    return found, None


def _check_revision(view: View, key: str, expected: int | None) -> None:
    if expected is None:
        return
    stored = view.get(entries, key)
    if (stored.revision if stored else 0) != expected:
        found = f"is at revision {stored.revision}" if stored else "is absent"
        raise Conflict(f"{key!r} {found}, not {f'at revision {expected}' if expected else 'absent'}")

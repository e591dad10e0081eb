"""The key-value store. Each write gets a new revision, and can be conditional on a revision or on holding a lock."""

from statemachine.kernel import App, Record, Transaction, View, costs
from statemachine.kernel.errors import Conflict, Invalid, TooLarge
from statemachine.kernel.public import public
from statemachine.model.kv import locks, sessions
from statemachine.model.texts import quoted

app = App("raftctl.kv")

MAX_KEY = 4 * 2**10
MAX_VALUE = 2**20
MAX_TRANSACTION = 1000
_PAGE_ENTRIES = 1000
_PAGE_BYTES = 2**20


@public
class Entry(Record):
    """A key with its value, and the revision of the write that last set it."""

    key: str
    value: bytes
    revision: int


class StoredValue(Record):
    """The stored value of a key. If `session` is set, the key is deleted when that session ends."""

    value: bytes
    revision: int
    session: str | None = None


entries = app.table("entries", StoredValue)
by_session = entries.index("session", lambda stored: stored.session)


def check_limits(key: str, value: bytes = b"") -> None:
    """Raise `Invalid` or `TooLarge` unless this key and value can be stored."""
    if not key:
        raise Invalid("a key cannot be empty")
    is_ascii = key.isascii()
    if not is_ascii and key.encode(errors="replace").decode() != key:
        raise Invalid("a key must be valid UTF-8")
    if len(key if is_ascii else key.encode()) > MAX_KEY:
        raise TooLarge("the key is over the limit of 4 KiB")
    if len(value) > MAX_VALUE:
        raise TooLarge("the value is over the limit of 1 MiB")


@costs.estimate(costs.LIGHT)
@app.command(name="put", role="writer")
def put(
    tx: Transaction,
    key: str,
    value: bytes,
    if_revision: int | None = None,
    if_held: locks.Grant | None = None,
    session: str | None = None,
) -> int:
    """Set a key, and return its new revision. An `if_revision` of 0 requires the key to be absent."""
    check_limits(key, value)
    if if_revision is not None or if_held is not None:
        _check_revision(tx, key, if_revision)
        locks.check_held(tx, if_held)
    if ((old := tx.get(entries, key)) and old.session) or session:
        _bind(tx, old, session)
    revision = tx.next_token()
    tx.put(entries, key, StoredValue(value, revision, session))
    return revision


@costs.estimate(costs.LIGHT)
@app.command(name="delete", role="writer")
def delete(tx: Transaction, key: str, if_revision: int | None = None, if_held: locks.Grant | None = None) -> bool:
    """Delete a key, and return whether it existed."""
    _check_revision(tx, key, if_revision)
    locks.check_held(tx, if_held)
    if (stored := tx.get(entries, key)) is None:
        return False
    _bind(tx, stored, None)
    tx.next_token()  # A deletion has a revision too, so that a watch can resume just after it.
    tx.delete(entries, key)
    return True


@costs.estimate(lambda _, call: 10 + 15 * len(call.writes) + len(call.if_revisions))
@app.command(name="transact", role="writer")
def transact(
    tx: Transaction,
    writes: tuple[tuple[str, bytes | None], ...],
    if_revisions: tuple[tuple[str, int], ...],
    if_held: locks.Grant | None,
) -> tuple[tuple[str, int], ...]:
    """Apply all of the writes, or none if a condition fails. Return the new revision of each key that was set.

    A write whose value is None deletes its key.
    """
    if len(writes) + len(if_revisions) > MAX_TRANSACTION:
        raise TooLarge(f"a transaction may have {MAX_TRANSACTION} writes and conditions")
    locks.check_held(tx, if_held)
    for key, expected in if_revisions:
        _check_revision(tx, key, expected)
    revisions = []
    for key, value in writes:
        if value is None:
            delete(tx, key)
        else:
            revisions.append((key, put(tx, key, value)))
    return tuple(revisions)


@app.query(name="get", role="reader")
def get(view: View, key: str) -> Entry | None:
    stored = view.get(entries, key)
    return Entry(key, stored.value, stored.revision) if stored else None


def page(view: View, prefix: str, start: str) -> tuple[list[Entry], str | None]:
    """Return a page of the entries under `prefix` from the key `start` on, and the next page's first key, if any."""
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


def _bind(tx: Transaction, old: StoredValue | None, session: str | None) -> None:
    """Update the sessions' key counts, for a key that leaves the session of `old` and joins `session`."""
    if old and old.session:
        sessions.count_keys(tx, old.session, -1)
    if session:
        sessions.count_keys(tx, session, +1)


def _check_revision(view: View, key: str, expected: int | None) -> None:
    if expected is None:
        return
    stored = view.get(entries, key)
    if (stored.revision if stored else 0) != expected:
        found = f"is at revision {stored.revision}" if stored else "is absent"
        wanted = f"at revision {expected}" if expected else "absent"
        raise Conflict(f"{quoted(key, 200)} {found}, not {wanted}", code="revision_mismatch")

"""Sessions: a claim to be alive, which lapses on the cluster clock unless it is renewed."""

from msgspec.structs import replace

from statemachine.kernel import costs
from statemachine.kernel.app import App
from statemachine.kernel.errors import Conflict, Invalid, NotFound, TooLarge
from statemachine.kernel.records import Record
from statemachine.kernel.transaction import SECOND, Transaction

app = App("raftctl.sessions")

MIN_TTL = 1 * SECOND
MAX_TTL = 300 * SECOND
MAX_KEYS = 1000
CLIENT_PREFIX = "s-"


class SessionRecord(Record):
    ttl: int
    deadline: int
    keys: int = 0
    """How many keys end with it."""


sessions = app.table("sessions", SessionRecord)
"""A node's session has the node's ID. A client makes up its own, which no node's can equal."""
by_deadline = sessions.index("deadline", lambda session: session.deadline)


def check_ttl(ttl: float) -> None:
    if not MIN_TTL <= ttl <= MAX_TTL:
        raise Invalid(f"a TTL must be from 1 s to 5 minutes, not {ttl / SECOND:g} s")


def start(tx: Transaction, session: str, ttl: int) -> None:
    check_ttl(ttl)
    tx.put(sessions, session, SessionRecord(ttl, tx.clock + ttl))


def check_client_session_id(session: str) -> None:
    if not session.startswith(CLIENT_PREFIX) or len(session) > 64:
        raise Invalid("that is not the ID of a client's session")


def require(tx: Transaction, session: str) -> SessionRecord:
    if (current := tx.get(sessions, session)) is None:
        raise NotFound("the session has lapsed", code="session_expired")
    return current


@costs.estimate(20)
@app.command(name="begin", role="writer")
def begin(tx: Transaction, session: str, ttl: int) -> None:
    check_client_session_id(session)
    if tx.get(sessions, session):
        raise Conflict("the session exists already")
    start(tx, session, ttl)


@costs.estimate(20)
@app.command(name="renew", role="writer", quota=False)
def renew(tx: Transaction, session: str) -> None:
    check_client_session_id(session)
    extend(tx, session, require(tx, session).ttl)


def extend(tx: Transaction, session: str, span: int) -> None:
    if current := tx.get(sessions, session):
        tx.put(sessions, session, replace(current, deadline=max(current.deadline, tx.clock + span)))


def count_keys(tx: Transaction, session: str, more: int) -> None:
    check_client_session_id(session)
    current = require(tx, session)
    if current.keys + more > MAX_KEYS:
        raise TooLarge(f"a session may hold {MAX_KEYS} keys")
    tx.put(sessions, session, replace(current, keys=current.keys + more))

"""Sessions: a claim to be alive, which lapses on the cluster clock unless it is renewed."""

from statemachine.kernel.app import App
from statemachine.kernel.errors import Invalid, NotFound
from statemachine.kernel.records import Record
from statemachine.kernel.transaction import SECOND, Transaction

app = App("raftctl.sessions")

MIN_TTL = 1 * SECOND
MAX_TTL = 300 * SECOND


class Session(Record):
    ttl: int
    deadline: int


sessions = app.table("sessions", Session)
"""A node's session has the node's ID."""
by_deadline = sessions.index("deadline", lambda session: session.deadline)


def check_ttl(ttl: int) -> None:
    if not MIN_TTL <= ttl <= MAX_TTL:
        raise Invalid(f"a TTL must be from 1 s to 5 minutes, not {ttl / SECOND:g} s")


def start(tx: Transaction, session: str, ttl: int) -> None:
    check_ttl(ttl)
    tx.put(sessions, session, Session(ttl, tx.clock + ttl))


@app.command(quota=False)
def renew(tx: Transaction, session: str) -> None:
    if (current := tx.get(sessions, session)) is None:
        raise NotFound("the session has lapsed")
    start(tx, session, current.ttl)

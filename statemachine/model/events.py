"""The cluster's history: what changed, and why. Each kind has its own bound, so a busy one pushes out no other."""

from itertools import islice
from typing import Literal

from statemachine.kernel.app import App
from statemachine.kernel.records import Record
from statemachine.kernel.tables import watchable
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View

app = App("raftctl.events")

KEPT_OF_A_KIND = 1000
PAGE = 500
_MAX_MESSAGE = 300

Kind = Literal["election", "node", "gateway", "job", "placement", "disk", "warning"]


class EventRecord(Record):
    number: int
    at: float
    kind: Kind
    subject: str
    """The name of the node, job or disk."""
    message: str


class Count(Record):
    recorded: int


events = app.table("events", EventRecord, key=tuple[str, int])
"""By kind, and by a place that the next of that kind takes over once the bound is reached."""
in_order = events.index("number", lambda event: event.number)
counts = watchable(app.table("counts", Count), "reader")
"""By kind. The count of all kinds has the empty key."""


def record(tx: Transaction, kind: Kind, subject: str, message: str) -> None:
    event = EventRecord(_count(tx, ""), tx.now, kind, subject, message[:_MAX_MESSAGE])
    tx.put(events, (kind, _count(tx, kind) % KEPT_OF_A_KIND), event)


def latest(view: View) -> int:
    count = view.get(counts, "")
    return count.recorded if count else 0


@app.command(name="note_election", quota=False)
def note_election(tx: Transaction, leader: str, term: int) -> None:
    record(tx, "election", leader, f"leads term {term}")


@app.query(name="page", role="reader")
def page(view: View, after: int) -> list[EventRecord]:
    return [event for _, event in islice(view.find(in_order, start=(after + 1,)), PAGE)]


def _count(tx: Transaction, kind: str) -> int:
    count = Count((tx.get(counts, kind) or Count(0)).recorded + 1)
    tx.put(counts, kind, count)
    return count.recorded

"""The state machine of a reservation service. A seat is first held, and becomes free again unless that is confirmed."""

from pydantic import BaseModel, Field

import statemachine as sm

app = sm.App("reservations")

SECOND = 1_000_000


class Order(BaseModel):
    customer: str = Field(min_length=1)
    seats: list[str] = Field(min_length=1, max_length=10)
    hold_seconds: int = Field(default=600, gt=0, le=3600)


class Seat(sm.Record):
    who: str
    expires: int | None = None


class Taken(sm.Rejected):
    """Someone else has one of the seats."""


class NotHeld(sm.Rejected):
    """The customer does not hold one of the seats, or its hold has expired."""


seats = app.table("seats", Seat)
by_expiry = seats.index("expiry", lambda seat: seat.expires)


@app.command
def hold(tx: sm.Transaction, order: Order) -> None:
    """Hold all of the seats, or none. Repeating an order changes nothing, so a customer can safely retry."""
    for name in order.seats:
        if (seat := tx.get(seats, name)) is None:
            tx.put(seats, name, Seat(order.customer, tx.clock + order.hold_seconds * SECOND))
        elif seat.who != order.customer:
            raise Taken(f"seat {name} is taken")


@app.command
def confirm(tx: sm.Transaction, order: Order) -> None:
    for name in order.seats:
        if (seat := tx.get(seats, name)) is None or seat.who != order.customer:
            raise NotHeld(f"seat {name} is not held for {order.customer}")
        tx.put(seats, name, Seat(order.customer))


@app.command
def book(tx: sm.Transaction, order: Order) -> None:
    hold(tx, order)
    confirm(tx, order)


@app.command
def release(tx: sm.Transaction, due: tuple[str, ...]) -> None:
    for name in due:
        if (seat := tx.get(seats, name)) and seat.expires is not None and seat.expires <= tx.clock:
            tx.delete(seats, name)


@app.query
def find_seat(view: sm.View, name: str) -> Seat | None:
    return view.get(seats, name)


@app.while_leader
async def release_expired_holds(leader: sm.AsyncLeadership) -> None:
    async for due in leader.deadlines(by_expiry):
        await leader.call(release, due)

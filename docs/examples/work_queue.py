"""A work queue as an `App`. Work that is taken and not finished in time goes back into the queue.

Embed it with `sm.Replica`, or load it into the daemons with `raftctl bootstrap --app work_queue:app`.
"""

import statemachine as sm

app = sm.App("queue")

SECOND = 1_000_000


class Work(sm.Record):
    text: str
    receipt: int | None = None
    deadline: int | None = None


work = app.table("work", Work, key=int)
waiting = work.index("waiting", lambda item: True if item.receipt is None else None)
by_deadline = work.index("deadline", lambda item: item.deadline)


@app.command
def push(tx: sm.Transaction, text: str) -> None:
    tx.put(work, tx.next_token(), Work(text))


@app.command
def take(tx: sm.Transaction, seconds: int) -> tuple[int, Work] | None:
    """Take the oldest waiting work for `seconds`, and return it with its number, or None if nothing is waiting."""
    for number, item in tx.find(waiting):
        taken = Work(item.text, receipt=tx.next_token(), deadline=tx.clock + seconds * SECOND)
        tx.put(work, number, taken)
        return number, taken
    return None


@app.command
def finish(tx: sm.Transaction, number: int, taken: Work) -> None:
    if tx.get(work, number) != taken:
        raise sm.Rejected("too late: the work went back into the queue")
    tx.delete(work, number)


@app.command
def put_back(tx: sm.Transaction, due: tuple[int, ...]) -> None:
    for number in due:
        if (item := tx.get(work, number)) and item.deadline is not None and item.deadline <= tx.clock:
            tx.put(work, number, Work(item.text))


@app.while_leader
async def put_back_overdue_work(leader: sm.AsyncLeadership) -> None:
    async for due in leader.deadlines(by_deadline):
        await leader.call(put_back, due)

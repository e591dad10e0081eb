"""The jobs that stand in line for disks. A job has one ticket for all of its disks, so no two wait for each other."""

from statemachine.kernel.app import App
from statemachine.kernel.records import Record
from statemachine.kernel.transaction import Transaction

app = App("raftctl.waiters")


class Waiter(Record):
    job: str
    disk: str
    ticket: int


waiters = app.table("waiters", Waiter, key=tuple[str, str])
in_line = waiters.index("line", lambda waiter: (waiter.disk, waiter.ticket))
_by_job = waiters.index("job", lambda waiter: waiter.job)


def stand(tx: Transaction, job: str, disks: tuple[str, ...]) -> None:
    """Have a job wait for exactly these. It keeps its place only if they are the ones that it was waiting for."""
    places = [waiter for _, waiter in tx.find(_by_job, job)]
    if [waiter.disk for waiter in places] == sorted(disks):
        return
    for waiter in places:
        tx.delete(waiters, (job, waiter.disk))
    ticket = tx.next_token()
    for disk in disks:
        tx.put(waiters, (job, disk), Waiter(job, disk, ticket))

"""What ends when a session lapses, or is closed."""

from statemachine.kernel.app import App
from statemachine.kernel.hooks import AsyncLeadership
from statemachine.kernel.transaction import SECOND, Transaction
from statemachine.model import attendance, kv, locks, nodes
from statemachine.model.sessions import by_deadline, check_clients_id, sessions

app = App("raftctl.lapses")


def end_session(tx: Transaction, session: str) -> None:
    for key, _ in tx.find(kv.by_session, session):
        kv.delete(tx, key)
    ended = tx.delete(sessions, session)
    locks.leave(tx, session)
    if ended and (node := tx.get(nodes.nodes, session)):
        attendance.lapse(tx, node, f"it was silent for {ended.ttl / SECOND:g}s")


@app.command(quota=False)
def close(tx: Transaction, session: str) -> None:
    check_clients_id(session)
    end_session(tx, session)


@app.command(quota=False)
def expire(tx: Transaction, due: tuple[str, ...]) -> None:
    for session in due:
        if (current := tx.get(sessions, session)) and current.deadline <= tx.clock:
            end_session(tx, session)


@app.while_leader
async def expire_sessions(leader: AsyncLeadership) -> None:
    async for due in leader.deadlines(by_deadline):
        await leader.call(expire, due)

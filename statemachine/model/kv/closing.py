"""What ends with a session: its keys, and its place in line for a lock."""

from statemachine.kernel import costs
from statemachine.kernel.app import App
from statemachine.kernel.transaction import Transaction
from statemachine.model.kv import locks, store as kv
from statemachine.model.kv.sessions import check_client_session_id, sessions

app = App("raftctl.closings")


def end_session(tx: Transaction, session: str) -> None:
    ended = tx.get(sessions, session)
    for key, _ in tx.find(kv.by_session, session) if ended and ended.keys else ():
        kv.delete(tx, key)
    tx.delete(sessions, session)
    locks.leave(tx, session)


@costs.estimate(lambda view, call: 50 + 15 * (session.keys if (session := view.get(sessions, call.session)) else 0))
@app.command(name="close", role="writer", quota=False)
def close(tx: Transaction, session: str) -> None:
    check_client_session_id(session)
    end_session(tx, session)

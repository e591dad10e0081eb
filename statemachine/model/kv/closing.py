"""Ending a session, which deletes its keys and gives up its lock.

This is separate from `expiry.py` because clients import it when they start, and that module imports most of the model.
"""

from statemachine.kernel import App, Transaction, costs
from statemachine.model.kv import locks, store as kv
from statemachine.model.kv.sessions import check_client_session_id, sessions

app = App("raftctl.closings")


def end_session(tx: Transaction, session: str) -> None:
    """Delete a session with its keys, and release its lock or its place in the lock's queue."""
    ended = tx.get(sessions, session)
    for key, _ in tx.find(kv.by_session, session) if ended and ended.keys else ():
        kv.delete(tx, key)
    tx.delete(sessions, session)
    locks.leave(tx, session)


@costs.estimate(lambda view, call: 50 + 15 * (session.keys if (session := view.get(sessions, call.session)) else 0))
@app.command(name="close", role="writer", quota=False)
def close(tx: Transaction, session: str) -> None:
    """End a client's session at its own request. Closing a session that has already ended does nothing."""
    check_client_session_id(session)
    end_session(tx, session)

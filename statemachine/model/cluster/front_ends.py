"""What front ends need from the replicated state: the URLs at which managers serve, and the holders of tokens.

A front end is a child process of a daemon that serves another protocol, and sends each request on its caller's behalf.
"""

from statemachine.kernel import App, Record, Transaction, View
from statemachine.model.cluster import nodes, tokens, users

app = App("raftctl.front_ends")


class FrontEnds(Record):
    """The URLs at which one node serves."""

    etcd: str


by_node = app.table("by_node", FrontEnds)


@app.command(name="announce", role="runner", quota=False)
def announce(tx: Transaction, node_id: str, served: FrontEnds | None) -> None:
    """Record where a manager serves, or with None that it does not. A runner serves nothing, whatever it says."""
    if served and (node := tx.get(nodes.nodes, node_id)) and node.role == nodes.MANAGER:
        tx.put(by_node, node_id, served)
    else:
        tx.delete(by_node, node_id)


@app.query(name="of_node", role="runner")
def of_node(view: View, node_id: str) -> FrontEnds | None:
    return view.get(by_node, node_id)


@app.query(name="token_holder")
def token_holder(view: View, digest: str, now: float) -> users.User | None:
    return tokens.holder(view, digest, now)

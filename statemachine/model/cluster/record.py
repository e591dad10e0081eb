"""What holds for the cluster as a whole."""

from statemachine.kernel.app import App
from statemachine.kernel.records import Record
from statemachine.kernel.transaction import SECOND, Transaction
from statemachine.kernel.views import View

app = App("raftctl.cluster")

DEFAULT_NODE_TTL = 10 * SECOND


class ClusterRecord(Record):
    node_ttl: int = DEFAULT_NODE_TTL
    """How long a silent node stays READY."""
    ready_millicores: int = 0
    node_changes: int = 0
    """How often something has changed about which tasks a node could take, apart from its room."""
    hold_until: int = 0
    """After a restore or recovery, no lock or lease is granted until the cluster clock reaches this."""
    restored_at: float = 0
    """When the last restore or recovery was."""


_table = app.table("cluster", ClusterRecord)
by_hold = _table.index("hold", lambda cluster: cluster.hold_until or None)


def get(view: View) -> ClusterRecord:
    return view.get(_table, "") or ClusterRecord()


def is_on_hold(view: View) -> bool:
    return view.clock < get(view).hold_until


def put(tx: Transaction, cluster: ClusterRecord) -> None:
    tx.put(_table, "", cluster)


class StoredAuthority(Record):
    """The cluster's CA. It is in the state, so exactly the managers hold it, under the log's checksums."""

    certificate: bytes
    key: bytes

    def __repr__(self) -> str:
        return "Authority(...)"


authority = app.table("authority", StoredAuthority)

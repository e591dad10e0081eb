"""Join codes, and the command that admits a new node with one. Only a code's hash is ever proposed or stored."""

import re
from itertools import count
from typing import Annotated

from msgspec.structs import replace

from statemachine.kernel import SECOND, App, AsyncLeadership, Record, Transaction, View
from statemachine.kernel.commands import StoredAs
from statemachine.kernel.errors import Conflict, Denied, Invalid
from statemachine.model import events
from statemachine.model.cluster import nodes, trust
from statemachine.model.cluster.nodes import Node
from statemachine.model.names import check_name
from statemachine.model.texts import quoted
from transports.address import Address

app = App("raftctl.enrolment")

MAX_CODE_TTL = 366 * 86400 * SECOND
_REMEMBERED = 86400 * SECOND
"""How long an expired code is kept, so that a node which joins late is told that it has expired."""
_ADVICE = "\nRun `raftctl invite` on a manager for a new one."
_REJOIN = "\nDelete its data directory, and join again."
_ID = re.compile(r"[A-Za-z0-9]{1,64}")


class StoredJoinCode(Record):
    """A join code's role, its remaining uses, and the time on the cluster clock at which it expires."""

    role: str
    uses: int
    deadline: int


class JoinRequest(Record):
    """What a new node says about itself when it asks to join. `key` is the fingerprint of its public key."""

    id: str
    key: str
    address: Address
    name: str
    name_is_fixed: bool = False
    """Whether the user chose the name. If so, a clash is refused instead of resolved with a suffix."""
    embedded: bool = False


codes = app.table("codes", StoredJoinCode)
by_removal = codes.index("removal", lambda code: code.deadline + _REMEMBERED)


@app.command(name="invite", role="admin", quota=False)
def invite(tx: Transaction, secret_hash: str, role: str, ttl: int, uses: int) -> float:
    """Store a join code's hash, and return the approximate Unix time at which it expires."""
    trust.require_no_rotation(tx, "invite a node")
    if role not in (nodes.MANAGER, nodes.RUNNER):
        raise Invalid(f"there is no role called {quoted(role)}")
    if uses < 1 or not SECOND <= ttl <= MAX_CODE_TTL:
        raise Invalid("a join code needs at least one use, and a TTL from 1 s to a year")
    tx.put(codes, secret_hash, StoredJoinCode(role, uses, tx.clock + ttl))
    return tx.now + ttl / SECOND


def check(view: View, secret_hash: str, request: JoinRequest) -> StoredJoinCode:
    """Return the stored join code if it admits this node, or else raise an error that says why it does not.

    A node that the code has already admitted may repeat its request, because the answer may have been lost.
    """
    trust.require_no_rotation(view, "admit a node")
    code = view.get(codes, secret_hash)
    if code is None:
        raise Denied("this cluster does not know the join code." + _ADVICE, code="join_code_unknown")
    known = view.get(nodes.nodes, request.id)
    if view.get(nodes.removed, request.id) or (known and (known.key != request.key or known.leaving)):
        raise Denied("this node was removed from the cluster." + _REJOIN, code="node_removed")
    if known and known.code == secret_hash:
        _check_clashes(view, request)
        return code
    if known:
        raise Conflict(f"this node has joined already, as {known.name}." + _REJOIN, code="already_joined")
    if not code.uses:
        raise Denied("the join code has been used already." + _ADVICE, code="join_code_used")
    if code.deadline <= view.clock:
        raise Denied(f"the join code expired {_ago(view.clock - code.deadline)}." + _ADVICE, code="join_code_expired")
    if request.embedded and code.role != nodes.MANAGER:
        raise Denied("the join code is for a runner, and a replica is a manager." + _ADVICE, code="wrong_role")
    if not _ID.fullmatch(request.id):  # Otherwise it could look like a voter ID or a client's session ID.
        raise Invalid("a node's ID is up to 64 letters and digits")
    check_name("node", request.name)
    _check_clashes(view, request)
    return code


def nodes_at_address(view: View, request: JoinRequest) -> list[Node]:
    """Return the other nodes whose records have the address of the joining node."""
    return [node for _, node in view.find(nodes.by_address, str(request.address)) if node.id != request.id]


def _check_clashes(view: View, request: JoinRequest) -> None:
    """Raise `Conflict` if the joining node's address or chosen name belongs to another node.

    The address of a runner that is not READY may pass to a new machine. If the name is the same too, the new node is
    probably that runner with a wiped data directory, whose old record must be removed first.
    """
    same_name = nodes.named(view, request.name)
    clashes = [
        (f"address {node.address}", node)
        for node in nodes_at_address(view, request)
        if node.role == nodes.MANAGER or node.state is nodes.NodeState.READY or node.name == request.name
    ]
    if request.name_is_fixed and same_name and same_name.id != request.id:
        clashes.append((f"name {same_name.name}", same_name))
    for clash, node in clashes:
        raise Conflict(
            f"the {clash} belongs to the node {node.name}.\n"
            f"If this node replaces it, first run `raftctl node rm {node.name}` on a manager.",
            code="node_clash",
        )


@app.command(name="refund", quota=False)
def refund(tx: Transaction, node_id: str) -> None:
    """Give back the use of a join code, for a node that is being removed without ever having registered."""
    node = tx.get(nodes.nodes, node_id)
    if node and node.leaving and (code := tx.get(codes, node.code)):
        tx.put(codes, node.code, replace(code, uses=code.uses + 1))
        nodes.save(tx, replace(node, code=""))


@app.command(name="enrol", quota=False)
def enrol(tx: Transaction, secret_hash: str, request: Annotated[JoinRequest, StoredAs("applicant")]) -> Node:
    """Admit a node with a join code, using up one of the code's uses, and return the node's record."""
    code = check(tx, secret_hash, request)
    node = tx.get(nodes.nodes, request.id)
    if node is None:
        tx.put(codes, secret_hash, replace(code, uses=code.uses - 1))
        candidates = (f"{request.name}-{n}" if n > 1 else request.name for n in count(1))
        name = next(name for name in candidates if nodes.named(tx, name) is None)
        node = Node(request.id, name, request.key, role=code.role, code=secret_hash, embedded=request.embedded)
        events.record(tx, "node", name, f"joined as a {code.role}, at {request.address}", code="node_joined")
    node = replace(node, address=request.address)
    nodes.save(tx, node)
    return node


@app.command(name="collect")
def collect(tx: Transaction, due: tuple[str, ...]) -> None:
    """Delete those of these join codes that expired more than a day ago."""
    for secret_hash in due:
        if (code := tx.get(codes, secret_hash)) and code.deadline + _REMEMBERED <= tx.clock:
            tx.delete(codes, secret_hash)


@app.while_leader
async def collect_codes(leader: AsyncLeadership) -> None:
    """Propose `collect` when expired join codes are due for deletion."""
    async for due in leader.deadlines(by_removal):
        await leader.call(collect, due)


def _ago(span: int) -> str:
    seconds = max(1, span // SECOND)
    size, unit = next(pair for pair in ((3600, "hour"), (60, "minute"), (1, "second")) if seconds >= pair[0])
    return f"{seconds // size} {unit}{'s' if seconds >= 2 * size else ''} ago"

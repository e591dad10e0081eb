"""Which gateway serves each runner: a consistent-hash ring with bounded loads, and a rebalancer.

A runner counts at a gateway from the moment that it is sent there, so runners that arrive together see each other.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache, partial
from hashlib import blake2b
from itertools import islice
from typing import Annotated

from msgspec.structs import replace

from statemachine.kernel import costs
from statemachine.kernel.app import App
from statemachine.kernel.commands import StoredAs
from statemachine.kernel.hooks import AsyncLeadership
from statemachine.kernel.records import Record
from statemachine.kernel.transaction import SECOND, Transaction
from statemachine.kernel.views import View
from statemachine.model import events
from statemachine.model.cluster import nodes, record as cluster
from statemachine.model.cluster.gateway_preference import GatewayPreference as GatewayPreference
from statemachine.model.kv import sessions

app = App("raftctl.ring")

REBALANCE_INTERVAL = SECOND // 2
"""The rebalancer rests this long after moving a hundredth of the runners, or one."""
_HANDED_OFF_AT_ONCE = 256
_CANDIDATES = 32
MANY_RUNNERS = 32
"""From so many runners at one gateway on, it takes a while for all of them to find another."""
_REDIAL_SPACING, _REST_PER_RUNNER = SECOND // 100, SECOND // 100
_FIRST_PIN, _LONGEST_PIN = 2 * SECOND, 300 * SECOND
_POINTS, _CIRCLE = 64, 2**64


class GatewayAssignment(Record):
    gateway: str
    pin: int = 0
    """How long it was last left alone after a move that failed. This doubles until one works."""
    pinned_until: int = 0
    was_spared: bool = False


class Load(Record):
    runners: int


class Cooldown(Record):
    deadline: int


assignments = app.table("seats", GatewayAssignment)
"""By runner."""
by_gateway = assignments.index("gateway", lambda assign: (assign.gateway, assign.pinned_until))
loads = app.table("loads", Load)
"""By gateway, for those that serve any."""
_rests = app.table("rests", Cooldown)
_by_deadline = _rests.index("deadline", lambda rest: rest.deadline)


def load_of(view: View, gateway: str) -> int:
    load = view.get(loads, gateway)
    return load.runners if load else 0


def open_gateways(view: View) -> dict[str, int]:
    """The managers that take runners, with their loads. One declares its commands only once it has caught up."""
    return {
        node.id: load_of(view, node.id)
        for node in nodes.managers(view)
        if node.state is nodes.NodeState.READY and not node.gives_up_vote and view.get(nodes.command_sets, node.id)
    }


def distance(runner: str, gateway: str) -> int:
    """How far clockwise it is from the runner's point to the gateway's nearest."""
    start, points = _point(runner), _points(gateway)
    return (points[bisect_left(points, start) % _POINTS] - start) % _CIRCLE


@costs.estimate(200)
@app.command(name="seat", quota=False)
def assign(
    tx: Transaction, runner: str, dialled: str, preference: Annotated[GatewayPreference, StoredAs("wish")]
) -> str:
    """Decide which gateway is to serve a runner that has dialled one."""
    node = nodes.require(tx, runner)
    if node.role != nodes.RUNNER or node.leaving:  # It is about to hear of that.
        return dialled
    if tx.get(sessions.sessions, runner) is None:  # So that the seat is freed if it never registers.
        sessions.start(tx, runner, cluster.get(tx).node_ttl)
    old = unassign(tx, runner) or GatewayAssignment("")
    if preference is GatewayPreference.STUCK:
        pin = min(max(_FIRST_PIN, 2 * old.pin), _LONGEST_PIN)
        new, why = GatewayAssignment(dialled, pin, tx.clock + pin), "it could not reach another"
        if _seated(tx) >= MANY_RUNNERS:  # That gateway may have died, and not be known to yet. No more are sent there.
            tx.put(_rests, "", Cooldown(tx.clock + min(_seated(tx) * _REST_PER_RUNNER, cluster.get(tx).node_ttl)))
    elif preference is GatewayPreference.STAY:
        new, why = GatewayAssignment(dialled), "it asked to stay"
    else:
        roomy = _with_room(tx)
        is_in_place = old.gateway == dialled and dialled in roomy
        new = GatewayAssignment(dialled if is_in_place else min(roomy, key=partial(distance, runner), default=dialled))
        why = "it is the next on the ring with room"
    _put(tx, runner, new, why if new.gateway != old.gateway else None)
    return new.gateway


def unassign(tx: Transaction, runner: str) -> GatewayAssignment | None:
    if old := tx.delete(assignments, runner):
        _count(tx, old.gateway, -1)
    return old


def redial_spread(view: View, gateway: str) -> float:
    """Over how many seconds a gateway's runners spread their dials if it is lost. It changes only as they double."""
    crowds = load_of(view, gateway) // MANY_RUNNERS
    span = (1 << crowds.bit_length()) * MANY_RUNNERS * _REDIAL_SPACING if crowds else 0
    return min(span, cluster.get(view).node_ttl // 2) / SECOND


def grant_grace_period(tx: Transaction, runner: str) -> bool:
    """Give a silent runner one more TTL, if it is one of a crowd whose gateway is silent too."""
    place, ttl = tx.get(assignments, runner), cluster.get(tx).node_ttl
    if place is None or place.was_spared or _seated(tx) < MANY_RUNNERS:
        return False
    session = tx.get(sessions.sessions, place.gateway)
    if session and session.deadline - tx.clock >= ttl // 2:
        return False
    tx.put(assignments, runner, replace(place, was_spared=True))
    sessions.extend(tx, runner, ttl)
    return True


def hand_off(tx: Transaction) -> int:
    """Send some of the runners of gateways that are not open to those that are. Returns how many."""
    gateways = open_gateways(tx)
    closed = [gateway for gateway, _ in tx.items(loads) if gateways and gateway not in gateways]
    runners = list(islice((runner for gateway in closed for runner in _movable(tx, gateway)), _HANDED_OFF_AT_ONCE))
    for runner in runners:
        old = unassign(tx, runner) or GatewayAssignment("")
        successor = GatewayAssignment(min(_with_room(tx), key=partial(distance, runner)), old.pin)
        _put(tx, runner, successor, f"{nodes.name_of(tx, old.gateway)} no longer takes runners")
        if not old.was_spared and _seated(tx) >= MANY_RUNNERS:
            sessions.extend(tx, runner, cluster.get(tx).node_ttl)
    return len(runners)


def is_uneven(view: View) -> bool:
    counts = open_gateways(view).values()
    return bool(counts) and (max(counts) - min(counts) > 1 or sum(counts) < _seated(view))


@app.command(name="rebalance", quota=False)
def rebalance(tx: Transaction) -> None:
    """One round. Each move is from a fullest gateway to an emptiest, so no fewer moves would do."""
    if (rest := tx.get(_rests, "")) and rest.deadline > tx.clock:
        return
    tx.delete(_rests, "")
    if hand_off(tx) == _HANDED_OFF_AT_ONCE:
        return
    moved = sum(_move_one(tx) for _ in range(max(1, min(_seated(tx) // 100, _HANDED_OFF_AT_ONCE))))
    if is_uneven(tx):
        tx.put(_rests, "", Cooldown(tx.clock + (REBALANCE_INTERVAL if moved else _FIRST_PIN)))


@app.while_leader
async def even_out(leader: AsyncLeadership) -> None:
    async for _ in leader.changes(nodes.nodes, nodes.command_sets, loads):
        if leader.view.get(_rests, "") is None and is_uneven(leader.view):
            await leader.call(rebalance)


@app.while_leader
async def end_rests(leader: AsyncLeadership) -> None:
    async for _ in leader.deadlines(_by_deadline):
        await leader.call(rebalance)


def _move_one(tx: Transaction) -> bool:
    gateways = open_gateways(tx)
    by_load = sorted(gateways, key=gateways.__getitem__)
    for source in reversed(by_load):
        if gateways[source] - gateways[target := by_load[0]] <= 1:
            break
        candidates = islice(_movable(tx, source), _CANDIDATES)
        if runner := min(candidates, key=partial(distance, gateway=target), default=None):
            old = unassign(tx, runner) or GatewayAssignment("")
            why = f"{nodes.name_of(tx, source)} served more than its share"
            _put(tx, runner, GatewayAssignment(target, old.pin), why)
            return True
    return False


def _with_room(view: View) -> list[str]:
    """For a runner that has no seat: the open gateways that serve fewer than ⌈runners ÷ gateways⌉."""
    gateways, runners = open_gateways(view), _seated(view) + 1
    return [gateway for gateway, load in gateways.items() if load * len(gateways) < runners]


def _movable(view: View, gateway: str) -> Iterator[str]:
    for runner, place in view.find(by_gateway, gateway):
        if place.pinned_until > view.clock:
            return
        yield runner


def _seated(view: View) -> int:
    return sum(load.runners for load in view.values(loads))


def _put(tx: Transaction, runner: str, place: GatewayAssignment, why: str | None) -> None:
    tx.put(assignments, runner, place)
    _count(tx, place.gateway, +1)
    if why:
        message = f"is served by {nodes.name_of(tx, place.gateway)}: {why}"
        events.record(tx, "gateway", nodes.name_of(tx, runner), message)


def _count(tx: Transaction, gateway: str, more: int) -> None:
    if runners := load_of(tx, gateway) + more:
        tx.put(loads, gateway, Load(runners))
    else:
        tx.delete(loads, gateway)


def _point(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest())


@lru_cache(maxsize=64)
def _points(gateway: str) -> list[int]:
    return sorted(_point(f"{gateway}/{number}") for number in range(_POINTS))

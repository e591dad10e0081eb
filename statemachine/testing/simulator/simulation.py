"""One seeded run: form a cluster, load it, break it, mend it, and check all that it promised."""

import asyncio
import hashlib
from collections import Counter
from random import Random
from typing import NamedTuple

from statemachine.kernel.errors import Removed
from statemachine.model.cluster import gateways, nodes
from statemachine.model.jobs import records as jobs
from statemachine.model.kv import store as kv
from statemachine.raft.settings import Settings
from statemachine.testing.simulator.cluster import SimulatedCluster
from statemachine.testing.simulator.faults import Faults
from statemachine.testing.simulator.invariants import Invariants, Violated
from statemachine.testing.simulator.linearizability import find_violation
from statemachine.testing.simulator.workloads import kv as workload
from statemachine.testing.simulator.workloads.coordination import Contention, Watching
from statemachine.testing.simulator.workloads.disks import Writers
from statemachine.testing.simulator.workloads.jobs import Operator, Placements
from statemachine.testing.simulator.workloads.services import Rollouts

FAULT_SECONDS = 10.0
_RECOVERY_SECONDS = 30.0
_RUNNERS = 3
_NODE_TTLS = 4, 10, 10
"""With the short one, nodes go down within the time of the faults, and their tasks are lost."""
_NODE_TTLS_WITH_DISKS = 2, 4
"""A term is twice as long, and is to run out within that time too."""


class Run(NamedTuple):
    counts: Counter[str]
    fingerprint: str
    """Of every timer, operation and state. Two runs of one seed have the same."""


def simulate(seed: int) -> Run:
    """Even seeds have three managers, and odd ones five. Of every three, the first has disks and the last a service.

    Raises `Violated` if a promise is broken.
    """
    try:
        with SimulatedCluster(
            seed, apps=[workload.app], settings=_settings(Random(seed)), attending=True, with_disks=seed % 3 == 0
        ) as cluster:
            return _run(cluster, 5 if seed % 2 else 3, with_service=seed % 3 == 2)
    except Exception as error:
        error.add_note(f"Replay it with: python -m statemachine.testing --first {seed} --seeds 1")
        raise


def _settings(random: Random) -> Settings:
    """Small bounds, so that a short run splits messages, fills windows, compacts, and sends snapshots in pieces."""
    return Settings(
        message_bytes=random.choice([1, 1000, 2**20]),
        window_bytes=random.choice([1, 2000, 2**22]),
        max_uncommitted=random.choice([1, 4, 16]),
        compaction_bytes=random.choice([4000, 12_000, 2**23]),
        chunk_bytes=random.choice([400, 2**20]),
    )


def _run(cluster: SimulatedCluster, managers: int, *, with_service: bool) -> Run:
    invariants = Invariants(cluster)
    watching = Watching(cluster)
    Placements(cluster, invariants)
    rollouts = Rollouts(cluster, invariants) if with_service else None
    writers = Writers(cluster, invariants) if cluster.with_disks else None
    cluster.form(managers, node_ttl=cluster.random.choice(_NODE_TTLS_WITH_DISKS if writers else _NODE_TTLS))
    for _ in range(_RUNNERS):
        cluster.complete(cluster.join(cluster.managers()[0], role=nodes.RUNNER))
    extras = [each for each in (rollouts, writers) if each]
    for extra in extras:
        extra.start()
    load, faults = workload.Workload(cluster, pause=0.3), Faults(cluster, invariants)
    load.start()
    operator = Operator(cluster)
    operator.start()
    endless = [cluster.clients.create_task(work) for work in (watching.run(), Contention(cluster, invariants).run())]
    faults.inject_for(FAULT_SECONDS)
    faults.end()
    cluster.complete(load.stop())
    cluster.complete(operator.stop())
    for extra in extras:
        cluster.complete(extra.stop())
    _check_progress(cluster)
    _check_gateways(cluster)
    _check_marks(cluster, load)
    _check_coordination(cluster, watching, endless)
    _check_jobs(cluster)
    if rollouts and not cluster.world.run(4 * _RECOVERY_SECONDS, rollouts.has_its_count):
        raise Violated("the service did not end with exactly its count, after the faults had stopped")
    if writers and not cluster.world.run(_RECOVERY_SECONDS, writers.are_at_rest):
        raise Violated("a lease or a volume was left behind, after the faults had stopped")
    if violation := find_violation(load.history):
        raise Violated(f"the history is not linearizable: {violation}")
    cluster.counts.update(
        {
            "operation answered": sum(operation.end is not None for operation in load.history),
            "outcome unknown": sum(operation.end is None for operation in load.history),
            "election": len(invariants.leaders) - 1,
            "entry committed": len(invariants.digests),
        }
    )
    return Run(
        cluster.counts,
        hashlib.sha256(repr((load.history, invariants.digests, cluster.world.trace)).encode()).hexdigest(),
    )


def _check_progress(cluster: SimulatedCluster) -> None:
    """Once the faults stop, a write commits, every manager votes and applies it, and only removed nodes have halted."""
    if not cluster.world.run(_RECOVERY_SECONDS, lambda: _has_settled(cluster)):
        raise Violated("the cluster did not settle after the faults had stopped")
    leader = cluster.leader()
    assert leader and leader.member
    cluster.complete(cluster.caller(leader).call(kv.put, "end", b""))
    members = [cluster.nodes[nodes.id_of(voter)].member for voter in leader.member.engine.voters]
    if not cluster.world.run(_RECOVERY_SECONDS, lambda: all(m and kv.get(m.store.view, "end") for m in members)):
        raise Violated("a write did not reach every manager after the faults had stopped")
    for node in cluster.nodes.values():
        record = leader.member.store.view.get(nodes.nodes, node.name)
        was_removed = isinstance(node.halted, Removed) and (record is None or record.leaving)
        if node.halted and not was_removed:
            raise Violated(f"{node.name} halted: {node.halted}")


def _has_settled(cluster: SimulatedCluster) -> bool:
    leader = cluster.leader()
    if leader is None or leader.member is None:
        return False
    managers = nodes.managers(leader.member.store.view)
    started = {manager.voter for manager in managers if manager.id in cluster.nodes}  # A join's answer may be lost.
    following = set(leader.member.engine.responsive()) | {leader.member.engine.me}
    return started == set(leader.member.engine.voters) == following and not any(node.gives_up_vote for node in managers)


def _check_gateways(cluster: SimulatedCluster) -> None:
    if not cluster.world.run(2 * _RECOVERY_SECONDS, lambda: _is_evenly_served(cluster)):
        raise Violated("some node is not ready, or the runners are not spread evenly, after the faults had stopped")


def _is_evenly_served(cluster: SimulatedCluster) -> bool:
    if (leader := cluster.leader()) is None or leader.member is None:
        return False
    view = leader.member.store.view
    for node_id, record in view.items(nodes.nodes):
        if node := cluster.nodes.get(node_id):
            seat, link = view.get(gateways.assignments, node_id), node.gateway_link and node.gateway_link.gateway
            is_served = seat.gateway == link.manager if seat and link else record.role == nodes.MANAGER and not seat
            if record.state is not nodes.NodeState.READY or record.role != node.role or not is_served:
                return False
    return not gateways.is_uneven(view)


def _check_coordination(cluster: SimulatedCluster, watching: Watching, clients: "list[asyncio.Task[None]]") -> None:
    grants = cluster.counts["lock granted"]
    recovered = cluster.world.run(
        _RECOVERY_SECONDS, lambda: cluster.counts["lock granted"] > grants and watching.has_caught_up()
    )
    for client in clients:
        if client.done():
            client.result()
        client.cancel()
    watching.check()
    if not recovered:
        raise Violated("the lock was not granted again, or the watch did not catch up, after the faults had stopped")


def _check_jobs(cluster: SimulatedCluster) -> None:
    def all_have_ended() -> bool:
        leader = cluster.leader()
        return bool(
            leader and leader.member and all(job.rollout for _, job in leader.member.store.view.find(jobs.active))
        )

    if not cluster.world.run(4 * _RECOVERY_SECONDS, all_have_ended):
        raise Violated("some job did not end after the faults had stopped")


def _check_marks(cluster: SimulatedCluster, load: workload.Workload) -> None:
    applied = dict(cluster.complete(cluster.caller(cluster.leader()).read(workload.marks)))
    for number, allowed in load.allowed_marks.items():
        if (times := applied.get(number, 0)) not in allowed:
            raise Violated(f"write {number} took effect {times} times; its client was told {sorted(allowed)}")

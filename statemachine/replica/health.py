"""What a member says of itself and of the other nodes."""

import asyncio
import math
import os

from statemachine.kernel.errors import Error
from statemachine.kernel.transaction import SECOND
from statemachine.model import cluster, nodes
from statemachine.model.nodes import NodeState
from statemachine.protocol import requests
from statemachine.protocol.documents import HealthCheck, LocalNode, NodeInfo, Status
from statemachine.raft.engine import Engine
from statemachine.replica.audit import Auditor
from statemachine.replica.profile import Profile
from statemachine.replica.router import Router
from statemachine.replica.store import Store
from statemachine.version import VERSION


class Health:
    def __init__(self, profile: Profile, engine: Engine, store: Store, router: Router, auditor: Auditor) -> None:
        self._profile, self._engine, self._store, self._router, self._auditor = profile, engine, store, router, auditor

    async def status(self) -> Status:
        """Answers within about a second, with or without a quorum."""
        engine, profile = self._engine, self._profile
        live, quorum = await self._quorum()
        view = self._store.view
        node = view.get(nodes.nodes, profile.id)
        state = node.state if node else NodeState.JOINING
        votes = profile.id in engine.voters
        checks = [
            quorum,
            HealthCheck("voting", votes, "this manager votes" if votes else "this manager is a learner"),
            HealthCheck("ready", state is NodeState.READY, f"this node is {state}"),
            self._state_check(),
            HealthCheck("log", True, "it ends at term {}, index {}".format(*engine.log_end)),
        ]
        if (held := cluster.get(view).hold_until - view.clock) > 0:
            checks.append(HealthCheck("hold", True, f"no lock or lease is granted for {math.ceil(held / SECOND)}s"))
        return Status(
            node=LocalNode(profile.id, profile.name, str(profile.address), os.getpid(), nodes.MANAGER, state, VERSION),
            leader=engine.leader and nodes.name_of(view, engine.leader),
            term=engine.term,
            applied_index=self._store.index,
            failure_tolerance=max(0, live - len(engine.voters) // 2 - 1),
            healthy=all(check.ok for check in checks),
            checks=checks,
        )

    def nodes(self) -> list[NodeInfo]:
        engine = self._engine
        return [
            NodeInfo(
                id=node.id,
                name=node.name,
                address=str(node.address) if node.address else None,
                role=node.role,
                state=node.state,
                leader=node.id == engine.leader,
                voting=node.id in engine.voters,
                gateway=None,
                version=node.version,
            )
            for _, node in self._store.view.find(nodes.by_name)
        ]

    async def _quorum(self) -> tuple[int, HealthCheck]:
        try:
            async with asyncio.timeout(self._engine.settings.election_timeout):
                await self._router.barrier()
                live = len(await self._router.ask_leader(requests.Census()))
        except (Error, TimeoutError) as error:
            return 0, HealthCheck(
                "quorum", False, str(error) or "no quorum confirms the leader, or this node is behind"
            )
        return live, HealthCheck("quorum", True, f"{live} of {len(self._engine.voters)} managers answer")

    def _state_check(self) -> HealthCheck:
        state = self._store.state
        if disagreeing := self._auditor.disagreeing:
            return HealthCheck("state", False, f"the digest differs from that of {', '.join(disagreeing)}")
        return HealthCheck(
            "state", state.size <= state.quota, f"{state.size / 2**20:.1f} MiB of a {state.quota / 2**20:g} MiB quota"
        )

"""Tells a developer when an old command can be deleted: counts the calls in the managers' logs, and compacts those."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from statemachine.kernel import machine
from statemachine.kernel.errors import Error, Unavailable
from statemachine.kernel.roles import BUILT_IN_PREFIX
from statemachine.model.cluster import nodes, upgrades
from statemachine.protocol.requests import logs as requests
from statemachine.protocol.requests.logs import CommandInfo
from statemachine.protocol.rpc import Request, T, ask
from statemachine.raft.engine import Engine
from statemachine.replica.consensus.fsm import Store
from statemachine.replica.consensus.peers import Peers
from statemachine.replica.consensus.router import Router
from statemachine.runtime.pacing import Pacer

_COUNT_TIMEOUT = 5.0


@dataclass
class LogHandlers:
    """Answers for this manager's log, and for all logs by asking the other managers."""

    engine: Engine
    store: Store
    peers: Peers
    router: Router
    _pacer: Pacer = field(default_factory=Pacer)

    async def answer_client(self, request: requests.AboutAllLogs) -> object:
        index = await self.router.barrier()
        upgrades.require(self.store.view, "looking into the managers' logs")
        managers = nodes.managers(self.store.view)
        if isinstance(request, requests.ListAppCommands):
            counts = await asyncio.gather(*map(self._try_count, managers))
            return self._describe(list(zip(managers, counts, strict=True)))
        for manager in managers:  # One at a time, so that only one manager is busy with a snapshot.
            await self._ask(manager, requests.CompactLog(index))
        return index

    async def answer_manager(self, request: requests.AboutOneLog) -> Any:
        if isinstance(request, requests.CompactLog):
            return await self.engine.compact_through(request.index)
        counts = Counter[str]()
        for payload in self.engine.payloads():
            counts.update(call.command for each in machine.decode_batch(payload).proposals for call in each.calls)
            await self._pacer.pause()
        return {name: count for name, count in counts.items() if not name.startswith(BUILT_IN_PREFIX)}

    async def _try_count(self, manager: nodes.Node) -> dict[str, int] | None:
        with contextlib.suppress(Error, TimeoutError):
            async with asyncio.timeout(_COUNT_TIMEOUT):
                return await self._ask(manager, requests.CountLoggedCommands())
        return None

    async def _ask(self, manager: nodes.Node, request: Request[T]) -> T:
        if manager.voter == self.engine.me:
            assert isinstance(request, requests.AboutOneLog)
            answer: T = await self.answer_manager(request)
            return answer
        if (channel := self.peers.channel(manager.voter)) is None:
            raise Unavailable(f"the manager {manager.name} is not reachable. Start it, or remove it")
        return await ask(channel, request)

    def _describe(self, logs: list[tuple[nodes.Node, dict[str, int] | None]]) -> list[CommandInfo]:
        declared = {node_id: dict(each.commands) for node_id, each in self.store.view.items(nodes.command_sets)}
        described = []
        for command in {name for names in declared.values() for name in names if not name.startswith(BUILT_IN_PREFIX)}:
            name, _, version = command.rpartition("@")
            missing_from = sorted(node.name for node, _ in logs if command not in declared.get(node.id, (command,)))
            needed_by = sorted(node.name for node, counts in logs if counts is None or command in counts)
            logged = max((counts or {}).get(command, 0) for _, counts in logs)
            described.append(CommandInfo(name, int(version), missing_from, logged, needed_by))
        return sorted(described, key=lambda each: (each.name, each.version))

"""Collects the nodes' measured use of CPU, memory and GPUs. A sample is taken on demand, and never enters the log."""

import asyncio
import contextlib
import math
from dataclasses import dataclass, field

from statemachine.kernel.errors import Error
from statemachine.model.cluster import nodes
from statemachine.protocol.requests import cluster as requests
from statemachine.protocol.types import NodeUsage
from statemachine.replica.consensus.fsm import Store
from statemachine.replica.dispatcher.sessions import Dispatcher

_MAX_AGE, _TIMEOUT, _BATCH = 5.0, 1.5, 32


@dataclass
class UsageCollector:
    """Asks every ready node at most once in five seconds, however many clients are looking."""

    store: Store
    dispatcher: Dispatcher
    _samples: dict[str, NodeUsage] = field(default_factory=dict)
    _asked: frozenset[str] = frozenset()
    _sampled_at: float = -math.inf
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def samples(self) -> dict[str, NodeUsage]:
        """Return the use of each node that answered in time, by its ID."""
        clock = asyncio.get_running_loop().time
        async with self._lock:
            ready = [node.id for node in self.store.view.values(nodes.nodes) if node.state is nodes.NodeState.READY]
            if clock() - self._sampled_at > _MAX_AGE:
                self._samples, self._asked, self._sampled_at = {}, frozenset(), clock()
            async with asyncio.TaskGroup() as group:
                for number, node_id in enumerate((each for each in ready if each not in self._asked), 1):
                    group.create_task(self._sample(node_id))
                    if number % _BATCH == 0:
                        await asyncio.sleep(0)
            self._asked = self._asked.union(ready)
            return self._samples

    async def _sample(self, node_id: str) -> None:
        if channel := self.dispatcher.route_to(node_id):
            with contextlib.suppress(Error, TimeoutError):  # A node of release 0.1 refuses the request.
                async with asyncio.timeout(_TIMEOUT):
                    self._samples[node_id] = await requests.ask(channel, requests.ReadUsage(node_id))

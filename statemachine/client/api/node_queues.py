"""Work on tasks' nodes. Each node has its own queue, so that one that is away holds up no other."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable

from statemachine.model.jobs.views import TaskInfo

_AT_ONCE_PER_NODE = 4


class NodeQueues:
    def __init__(self, group: asyncio.TaskGroup, work: Callable[[TaskInfo], Awaitable[None]]) -> None:
        self._group, self._work = group, work
        self._queues: dict[str | None, deque[TaskInfo]] = defaultdict(deque)
        self._workers: Counter[str | None] = Counter()

    def add(self, task: TaskInfo) -> None:
        self._queues[task.node].append(task)
        if self._workers[task.node] < _AT_ONCE_PER_NODE:
            self._workers[task.node] += 1
            self._group.create_task(self._drain(task.node))

    def abandon(self, node: str | None) -> deque[TaskInfo]:
        """Take back those that are waiting for this node."""
        return self._queues.pop(node, deque())

    async def _drain(self, node: str | None) -> None:
        while self._queues[node]:
            await self._work(self._queues[node].popleft())
        self._workers[node] -= 1

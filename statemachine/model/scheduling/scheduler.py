"""The scheduler, which chooses nodes for tasks. Its choices are only preferences: the READY gate decides.

Jobs that have the same demands on a node share a queue. Each queue keeps its jobs in the order in which they are
served, and the nodes that have room for them in order of load. So the work of planning grows with the number of changed
nodes and jobs times the number of queues, and not with the size of the cluster.

The scheduler's state is in the leader's memory only, and a new leader builds it again.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, count

from msgspec.structs import replace
from sortedcontainers import SortedList

from statemachine.kernel import View
from statemachine.model.cluster import disk_space, nodes
from statemachine.model.cluster.disk_space import DiskSpace
from statemachine.model.cluster.nodes import Node
from statemachine.model.disks import queue as disk_queue, records as disks
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.jobs.tasks import Task
from statemachine.model.scheduling import confinement
from statemachine.model.scheduling.eligibility import Refusal, demands, is_eligible, refusal
from statemachine.model.scheduling.ready_gate import allowance, with_task

MAX_PLACEMENTS = 256
_MAX_JOB_WORK = 128
_IDLE_QUEUES_KEPT = 16

Rank = tuple[float, int, str]
"""A node's sort key: its load, the turn at which it was last given a task, and its ID."""
Priority = tuple[int, int, float, str]
"""A job's sort key: its running tasks, the turn at which it was last served, its submission time, and its name."""


def load(node: Node) -> float:
    """Return the fraction of a node's CPU or of its memory that is in use, whichever is larger."""
    capacity = node.capacity
    return max(node.used.millicores / max(1, capacity.millicores), node.used.memory / max(1, capacity.memory))


class _JobQueue:
    """The waiting jobs that have the same demands, and the nodes that have room for one of their tasks."""

    def __init__(self, spec: JobSpec) -> None:
        self.spec = spec
        self.waiting: SortedList[Priority] = SortedList()
        self.candidates: SortedList[Rank] = SortedList()
        self.ranks: dict[str, Rank] = {}
        self.reserved: str | None = None
        """The node that is being kept free of other jobs' new tasks, so that this queue's task will fit."""

    @property
    def is_starved(self) -> bool:
        """Whether the queue's first job has no running task, and no node has room for one."""
        return bool(self.waiting) and not self.candidates and not self.waiting[0][0]

    def rerank(self, node_id: str, node: Node | None, space: DiskSpace | None, turn: int) -> None:
        if old := self.ranks.pop(node_id, None):
            self.candidates.remove(old)
        if node and not refusal(node, self.spec, space):
            self.ranks[node_id] = load(node), turn, node_id
            self.candidates.add(self.ranks[node_id])


class Scheduler:
    """Plans placements from its own index of the nodes and the waiting jobs.

    The caller must pass each changed node to `note_node` and each changed job to `note_job`. After proposing a plan, it
    must do the same for the nodes and jobs in that plan, because the gate may have refused some of it.
    """

    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._spaces: dict[str, DiskSpace | None] = {}
        self._queues: dict[object, _JobQueue] = {}
        self._waiting: dict[str, tuple[_JobQueue, Priority]] = {}
        self._turns = count(1)
        self._node_turns: dict[str, int] = {}
        self._job_turns: dict[str, int] = {}

    def note_node(self, view: View, node_id: str) -> None:
        self._set_node(node_id, view.get(nodes.nodes, node_id), view.get(disk_space.by_node, node_id))

    def note_job(self, view: View, name: str) -> None:
        self._dequeue(name)
        job = view.get(jobs.jobs, name)
        if job is None or job.is_over:
            self._job_turns.pop(name, None)
        elif allowance(view, job) and not (job.disks and disk_queue.obstacle(view, job)):
            priority = job.running, self._job_turns.get(name, 0), job.submitted_at, name
            self._enqueue(self._queue_for(confinement.spec_to_place(view, job)), priority)

    def plan(self, view: View) -> list[tuple[Task, str]]:
        """Return a bounded list of tasks, each with the ID of the node chosen for it.

        The job with the fewest running tasks is served first, and its task goes to the least loaded node that may take
        it.
        """
        placements: list[tuple[Task, str]] = []
        matches: dict[str, Iterator[tuple[Task, str]]] = {}
        skipped: list[tuple[_JobQueue, Priority]] = []
        job_work, served = 0, set[str]()
        while len(placements) < MAX_PLACEMENTS and job_work < _MAX_JOB_WORK:
            if not (servable := [each for each in self._queues.values() if each.waiting and each.candidates]):
                break
            queue = min(servable, key=lambda each: each.waiting[0])
            running, _, submitted_at, name = priority = queue.waiting[0]
            if name not in matches:
                matches[name] = self._matches(view, queue, name)
            match = next(matches[name], None)
            self._dequeue(name)
            if match is None:
                skipped.append((queue, priority))
                continue
            placements.append(match)
            job_work += 0 if name in served else _work_for_job(view, name)
            served.add(name)
            turn = self._node_turns[match[1]] = self._job_turns[name] = next(self._turns)
            self._set_node(match[1], with_task(self._nodes[match[1]], queue.spec), self._spaces[match[1]])
            self._enqueue(queue, (running + 1, turn, submitted_at, name))
        for queue, priority in skipped:
            self._enqueue(queue, priority)
        for key in [key for key, queue in self._queues.items() if not queue.waiting][:-_IDLE_QUEUES_KEPT]:
            del self._queues[key]
        return placements

    def _matches(self, view: View, queue: _JobQueue, name: str) -> Iterator[tuple[Task, str]]:
        """Yield a job's placeable tasks with a node for each, lazily, so that each choice sees the earlier ones."""
        if (job := view.get(jobs.jobs, name)) is None:  # The job was removed while the planner paused.
            return
        left = allowance(view, job)
        siblings = _siblings(view, job) if job.rollout else None
        for _, task in view.find(tasks.placeable, name, job.iteration):
            if task.only_on:
                node_id = task.only_on if task.only_on in queue.ranks else None
            elif job.disks:
                node_id = self._node_for_disks(view, queue, job)
            elif siblings is not None:
                node_id = _spread(queue, siblings)
            else:
                must_yield = self._waiting[name][1][0] > 0
                ranked = chain(self._near(queue, task), (each for *_, each in queue.candidates))
                node_id = next((each for each in ranked if not (must_yield and self._is_reserved(view, each))), None)
            if not left or not (node_id or task.only_on):
                return
            if node_id:
                left -= 1
                yield task, node_id

    def _near(self, queue: _JobQueue, task: Task) -> tuple[str, ...]:
        """Return the node that has most of the task's inputs, if it has room and a core for one more task.

        A task reserves only a tenth of a core by default, so room alone would put a whole job on that node.
        """
        if task.near is None or (rank := queue.ranks.get(task.near)) is None:
            return ()
        node = self._nodes[task.near]
        has_core = 1000 * node.tasks < node.capacity.millicores
        return (node.id,) if has_core or rank[0] <= queue.candidates[0][0] else ()

    def _node_for_disks(self, view: View, queue: _JobQueue, job: jobs.JobRecord) -> str | None:
        """Choose a node for a job with disks, or return None if the job must wait.

        A node that failed to mount one of the job's shared disks is tried again only if all eligible nodes have failed.
        """
        if disk_queue.obstacle(view, job):
            return None
        if home := disk_queue.home_of(view, job.disks):
            return home if home in queue.ranks else None
        lacking = {node_id for name in job.disks for node_id, _ in disks.resolve(view, name).lacking}
        if all(node.id in lacking for node in self._nodes.values() if is_eligible(node, queue.spec)):
            lacking.clear()
        return next((node_id for *_, node_id in queue.candidates if node_id not in lacking), None)

    def _is_reserved(self, view: View, node_id: str) -> bool:
        """Return whether this node is kept free for a job that has no running task and no node with room for one.

        The node is reserved now if such a job needs it. Without reservations, small tasks would refill each gap before
        a large task fits. So a job that already has running tasks stays off a reserved node.
        """
        for queue in self._queues.values():
            if not queue.is_starved or (queue.reserved and not self._could_be_emptied(view, queue, queue.reserved)):
                queue.reserved = None
            if queue.is_starved and not queue.reserved and self._could_be_emptied(view, queue, node_id):
                queue.reserved = node_id
            if queue.reserved == node_id:
                return True
        return False

    def _could_be_emptied(self, view: View, queue: _JobQueue, node_id: str) -> bool:
        """Return whether the queue's task would fit on the node once the waiting jobs' tasks end."""
        node = self._nodes.get(node_id)
        if node is None or refusal(node, queue.spec, self._spaces[node_id]) is not Refusal.NO_ROOM:
            return False
        staying = (task for _, task in view.find(tasks.live_by_node, node_id) if task.job not in self._waiting)
        room = node.capacity
        for task in staying:
            room -= jobs.spec_of(view, task.job, task.iteration).needs
        return queue.spec.needs.fits_in(room)

    def _set_node(self, node_id: str, node: Node | None, space: DiskSpace | None) -> None:
        if (node, space) == (self._nodes.get(node_id), self._spaces.get(node_id)):
            return
        if node:
            self._nodes[node_id], self._spaces[node_id] = node, space
        else:
            del self._nodes[node_id], self._spaces[node_id]
            self._node_turns.pop(node_id, None)
        for queue in self._queues.values():
            queue.rerank(node_id, node, space, self._node_turns.get(node_id, 0))

    def _queue_for(self, spec: JobSpec) -> _JobQueue:
        key = demands(spec)
        if key not in self._queues:
            self._queues[key] = queue = _JobQueue(replace(spec, files=(), items=(), env=()))
            for node_id, node in self._nodes.items():
                queue.rerank(node_id, node, self._spaces[node_id], self._node_turns.get(node_id, 0))
        return self._queues[key]

    def _enqueue(self, queue: _JobQueue, priority: Priority) -> None:
        queue.waiting.add(priority)
        self._waiting[priority[-1]] = queue, priority

    def _dequeue(self, name: str) -> None:
        if entry := self._waiting.pop(name, None):
            entry[0].waiting.remove(entry[1])


def _work_for_job(view: View, name: str) -> int:
    """Estimate the fixed work that the `place` command does for each job in a plan. A job with no disks costs 1."""
    return 1 + 4 * len(jobs.resolve(view, name).disks)


def _siblings(view: View, job: jobs.JobRecord) -> Counter[str | None]:
    """Count, for each node, the service's live tasks that run its current template."""
    live = (task for _, task in view.find(tasks.unstopped, job.name))
    return Counter(task.node for task in live if job.rollout and task.template == job.rollout.template)


def _spread(queue: _JobQueue, siblings: Counter[str | None]) -> str:
    """Choose the least loaded of the nodes with the fewest of a service's tasks, and count the new task there.

    Spreading the tasks means that the loss of one node takes down as few of them as possible.
    """
    best = min((node_id for *_, node_id in queue.candidates.islice(stop=len(siblings) + 1)), key=siblings.__getitem__)
    siblings[best] += 1
    return best

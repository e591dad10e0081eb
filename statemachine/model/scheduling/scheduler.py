"""The scheduler, which chooses nodes for tasks. Its choices are only preferences: the READY gate decides.

Jobs that have the same demands on a node share a queue, which keeps the nodes that have room for them in order of
preference. `turns.py` gives the order in which the jobs are served. So the work of planning grows with the number of
changed nodes and jobs times the number of queues, and not with the size of the cluster.

The scheduler's state is in the leader's memory only, and a new leader builds it again.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from msgspec.structs import replace
from sortedcontainers import SortedList

from statemachine.kernel import View
from statemachine.model.cluster import disk_space, nodes
from statemachine.model.cluster.disk_space import DiskSpace
from statemachine.model.cluster.nodes import Node
from statemachine.model.disks import queue as disk_queue, records as disks
from statemachine.model.jobs import reconciler, records as jobs, tasks
from statemachine.model.jobs.spec import MAX_PRIORITY, JobSpec
from statemachine.model.jobs.tasks import Task
from statemachine.model.resources import Resources
from statemachine.model.scheduling import confinement
from statemachine.model.scheduling.eligibility import Refusal, demands, is_eligible, refusal, with_task
from statemachine.model.scheduling.ready_gate import allowance
from statemachine.model.scheduling.reservations import BlockedJob, Reservations
from statemachine.model.scheduling.turns import Turns

MAX_PLACEMENTS = 256
_MAX_JOB_WORK = 128
_IDLE_QUEUES_KEPT = 16

Rank = tuple[bool, float, int, str]
"""A node's sort key: its `preference`, the turn at which it was last given a task, and its ID."""


def preference(node: Node, spec: JobSpec) -> tuple[bool, float]:
    """Return a key that is smaller for a better node.

    A task that needs no GPU first fills the cores of the nodes that have none. Then comes the load, which is the
    fraction of a node's CPU or of its memory that is in use, whichever is larger.
    """
    capacity = node.capacity
    load = max(node.used.millicores / max(1, capacity.millicores), node.used.memory / max(1, capacity.memory))
    return not spec.gpus and (bool(node.offered.gpus) or not _has_core(node)), load


def _has_core(node: Node) -> bool:
    """Return whether a node has a core for one more task.

    A task reserves only a tenth of a core by default, so room alone would put a whole job on a preferred node.
    """
    return 1000 * node.tasks < node.capacity.millicores


class _JobQueue:
    """The nodes that have room for a task of the jobs that have the same demands."""

    def __init__(self, spec: JobSpec) -> None:
        self.spec = spec
        self.candidates: SortedList[Rank] = SortedList()
        self.ranks: dict[str, Rank] = {}

    def rerank(self, node_id: str, node: Node | None, space: DiskSpace | None, turn: int) -> None:
        if old := self.ranks.pop(node_id, None):
            self.candidates.remove(old)
        if node and not refusal(node, self.spec, space):
            self.ranks[node_id] = *preference(node, self.spec), turn, node_id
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
        self._turns: Turns[_JobQueue] = Turns()
        self._reservations = Reservations(self._nodes, self._refusal, self._turns.is_waiting)
        self._node_turns: dict[str, int] = {}
        self.awaited: list[str] = []
        """The jobs for which the last plan left room, because they are about to create tasks. Reconcile them next."""

    def note_node(self, view: View, node_id: str) -> None:
        self._set_node(node_id, view.get(nodes.nodes, node_id), view.get(disk_space.by_node, node_id))

    def note_job(self, view: View, name: str) -> None:
        self._reservations.release(name)
        if (job := view.get(jobs.jobs, name)) is None:
            self._turns.forget(name)
            return
        has_tasks = allowance(view, job) and not (job.disks and disk_queue.obstacle(view, job))
        is_waiting = has_tasks or _is_about_to_begin(view, job)
        queue = self._queue_for(confinement.spec_to_place(view, job)) if is_waiting else None
        self._turns.note(view, job, 0 if job.is_over else jobs.current_spec(view, job).priority, queue)

    def plan(self, view: View) -> list[tuple[Task, str]]:
        """Return a bounded list of tasks, each with the ID of the node chosen for it.

        A job creates only a few tasks at a time. If it has run out of them while there is room for more, the jobs of
        lower priority wait for the next plan.
        """
        placements: list[tuple[Task, str]] = []
        matches: dict[str, Iterator[tuple[Task, str | None]]] = {}
        served, job_work, floor = Counter[str](), 0, -MAX_PRIORITY
        closed: set[_JobQueue] = set()
        with_room = [queue for queue in self._turns.sizes if queue.candidates]
        self._reservations.begin_plan()
        self.awaited = []
        for priority, (running, *_, name), queue in self._turns.in_order(closed) if with_room else ():
            if priority < floor and queue.spec.needs != Resources():
                closed.add(queue)
                continue
            if (job := view.get(jobs.jobs, name)) is None:  # The job was removed while the planner paused.
                continue
            if name not in matches:
                matches[name] = self._matches(view, queue, job, priority)
            task, node_id = next(matches[name], (None, None))
            if task and node_id:
                placements.append((task, node_id))
                job_work += 0 if served[name] else _work_for_job(job)
                job_work += queue.spec.gpus and 1 + queue.spec.gpus // 4
                served[name] += 1
                self._reservations.release(name)
                self._node_turns[node_id] = self._turns.serve(name)
                self._set_node(node_id, with_task(self._nodes[node_id], queue.spec), self._spaces[node_id])
            elif task:
                only_on, left = _tied_nodes(view, job), allowance(view, job) - served[name]
                self._reservations.add(BlockedJob(name, queue.spec, priority, running, left, task.created_at, only_on))
                if not (queue.candidates and (only_on is not None or job.disks)):
                    closed.add(queue)  # The jobs after it in its queue would find no node either.
            elif not queue.candidates:
                pass
            elif _has_more(view, job, running) if served[name] else _is_about_to_begin(view, job):
                floor = max(floor, priority)
                self.awaited.append(name)
            while with_room and (with_room[-1] in closed or not with_room[-1].candidates):
                with_room.pop()
            if not with_room or len(placements) == MAX_PLACEMENTS or job_work >= _MAX_JOB_WORK:
                break
        for key in [key for key, queue in self._queues.items() if queue not in self._turns.sizes][:-_IDLE_QUEUES_KEPT]:
            del self._queues[key]
        return placements

    def is_awaited(self, node: Node) -> bool:
        """Return whether a waiting job could use room on this node."""
        return any(is_eligible(node, queue.spec) for queue in self._turns.sizes)

    def _matches(
        self, view: View, queue: _JobQueue, job: jobs.JobRecord, priority: int
    ) -> Iterator[tuple[Task, str | None]]:
        """Yield a job's placeable tasks with a node for each, lazily, so that each choice sees the earlier ones.

        If a task must wait for a node, it comes last, with None.
        """

        def unreserved(node_ids: Iterable[str | None]) -> Iterator[str]:
            with_room = (self._nodes[each] for each in node_ids if each and each in queue.ranks)
            return (node.id for node in with_room if not self._reservations.forbid(view, node, queue.spec, priority))

        left, unplaced = allowance(view, job), None
        if job.disks and disk_queue.obstacle(view, job):
            return
        siblings = _siblings(view, job) if job.rollout and queue.candidates else None
        for _, task in view.find(tasks.placeable, job.name, job.iteration):
            if not left:
                return
            ranked = (rank[-1] for rank in queue.candidates)
            if task.only_on:
                node_id = next(unreserved([task.only_on]), None)
            elif job.disks:
                node_id = next(unreserved(self._nodes_for_disks(view, queue, job)), None)
            elif siblings is not None:
                node_id = _spread(unreserved(ranked), siblings)
            else:
                node_id = next(unreserved(chain(self._near(queue, task), ranked)), None)
            if node_id:
                left -= 1
                yield task, node_id
                continue
            unplaced = unplaced or task
            if not (task.only_on and queue.candidates):
                break
        if unplaced:
            yield unplaced, None

    def _near(self, queue: _JobQueue, task: Task) -> tuple[str, ...]:
        """Return the node that has most of the task's inputs, if it has room and a core for one more task."""
        if task.near is None or (rank := queue.ranks.get(task.near)) is None:
            return ()
        return (task.near,) if _has_core(self._nodes[task.near]) or rank[:2] <= queue.candidates[0][:2] else ()

    def _nodes_for_disks(self, view: View, queue: _JobQueue, job: jobs.JobRecord) -> Iterable[str]:
        """Return the nodes that a job with disks could use, best first.

        A node that failed to mount one of the job's shared disks is tried again only if all eligible nodes have failed.
        """
        if home := disk_queue.home_of(view, job.disks):
            return [home]
        lacking = {node_id for name in job.disks for node_id, _ in disks.resolve(view, name).lacking}
        if all(node.id in lacking for node in self._nodes.values() if is_eligible(node, queue.spec)):
            lacking.clear()
        return (node_id for *_, node_id in queue.candidates if node_id not in lacking)

    def _refusal(self, node_id: str, spec: JobSpec) -> Refusal | None:
        node = self._nodes.get(node_id)
        return refusal(node, spec, self._spaces[node_id]) if node else Refusal.NOT_READY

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


def _is_about_to_begin(view: View, job: jobs.JobRecord) -> bool:
    """Return whether the reconciler's next step with a job creates tasks that could be placed at once."""
    if job.rollout or job.disks or job.begun >= job.slots or not reconciler.can_begin(view, job):
        return False
    return not jobs.current_spec(view, job).inputs


def _has_more(view: View, job: jobs.JobRecord, running: int) -> bool:
    """Return whether a batch job that runs this many tasks, and has none waiting, would begin more slots."""
    spec = jobs.current_spec(view, job)
    return not (job.rollout or spec.inputs) and job.begun < job.slots and running < jobs.concurrency(view, spec)


def _tied_nodes(view: View, job: jobs.JobRecord) -> set[str] | None:
    """Return the IDs of the only nodes that a job's waiting tasks may go to, or None if they may go to any."""
    if home := disk_queue.home_of(view, job.disks):
        return {home}
    if jobs.current_spec(view, job).mode != "global":
        return None
    return {task.only_on or "" for _, task in view.find(tasks.placeable, job.name, job.iteration)}


def _work_for_job(job: jobs.JobRecord) -> int:
    """Estimate the fixed work that the `place` command does for each job in a plan. A job with no disks costs 1."""
    return 1 + 4 * len(job.disks)


def _siblings(view: View, job: jobs.JobRecord) -> Counter[str | None]:
    """Count, for each node, the service's live tasks that run its current template."""
    live = (task for _, task in view.find(tasks.unstopped, job.name))
    return Counter(task.node for task in live if job.rollout and task.template == job.rollout.template)


def _spread(ranked: Iterator[str], siblings: Counter[str | None]) -> str | None:
    """Choose the best of the nodes with the fewest of a service's tasks, and count the new task there.

    Spreading the tasks means that the loss of one node takes down as few of them as possible.
    """
    best = min(islice(ranked, len(siblings) + 1), key=siblings.__getitem__, default=None)
    siblings[best] += 1
    return best

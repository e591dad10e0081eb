"""Picks nodes for tasks. It only prefers: the placement gate decides.

Jobs that ask the same of a node stand in one line, which keeps the nodes that have room for it in order of load. So the
work done follows the nodes and jobs that have changed, times the number of lines, and not how many there are.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import count

from msgspec.structs import replace
from sortedcontainers import SortedList

from statemachine.kernel.views import View
from statemachine.model.cluster import disk_space, nodes
from statemachine.model.cluster.disk_space import DiskSpace
from statemachine.model.cluster.nodes import Node
from statemachine.model.disks import queue as disk_queue, records as disks
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.jobs.tasks import Task
from statemachine.model.scheduling.eligibility import Refusal, demands, is_eligible, refusal
from statemachine.model.scheduling.ready_gate import allowance, with_task

MAX_PLACEMENTS = 256
_MAX_JOB_WORK = 128
_IDLE_LINES_KEPT = 16

Rank = tuple[float, int, str]
"""A node's load, the turn at which it was last given a task, and its ID."""
Ticket = tuple[int, int, float, str]
"""A job's running tasks, the turn at which it was last served, when it was submitted, and its name."""


def load(node: Node) -> float:
    capacity = node.capacity
    return max(node.used.millicores / max(1, capacity.millicores), node.used.memory / max(1, capacity.memory))


class _Line:
    def __init__(self, spec: JobSpec) -> None:
        self.spec = spec
        self.tickets: SortedList[Ticket] = SortedList()
        self.room: SortedList[Rank] = SortedList()
        self.ranks: dict[str, Rank] = {}
        self.reserved: str | None = None
        """The node that is being emptied for it."""

    @property
    def is_starved(self) -> bool:
        """Its first job has nothing running, and no node has room."""
        return bool(self.tickets) and not self.room and not self.tickets[0][0]

    def rerank(self, node_id: str, node: Node | None, space: DiskSpace | None, turn: int) -> None:
        if old := self.ranks.pop(node_id, None):
            self.room.remove(old)
        if node and not refusal(node, self.spec, space):
            self.ranks[node_id] = load(node), turn, node_id
            self.room.add(self.ranks[node_id])


class Scheduler:
    """Tell it of each node and job that has changed, and of those in a plan once that has been proposed."""

    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._spaces: dict[str, DiskSpace | None] = {}
        self._lines: dict[object, _Line] = {}
        self._waiting: dict[str, tuple[_Line, Ticket]] = {}
        self._turns = count(1)
        self._node_turns: dict[str, int] = {}
        self._job_turns: dict[str, int] = {}

    def note_node(self, view: View, node_id: str) -> None:
        self._set_node(node_id, view.get(nodes.nodes, node_id), view.get(disk_space.by_node, node_id))

    def note_job(self, view: View, name: str) -> None:
        self._leave_line(name)
        job = view.get(jobs.jobs, name)
        if job is None or job.is_over:
            self._job_turns.pop(name, None)
        elif allowance(view, job) and not (job.disks and disk_queue.obstacle(view, job)):
            ticket = job.running, self._job_turns.get(name, 0), job.submitted_at, name
            self._join_line(self._line_for(jobs.current_spec(view, job)), ticket)

    def plan(self, view: View) -> list[tuple[Task, str]]:
        """The job with the fewest tasks running goes first, and its task to the least loaded node that may have it."""
        placements: list[tuple[Task, str]] = []
        queues: dict[str, Iterator[tuple[Task, str]]] = {}
        passed: list[tuple[_Line, Ticket]] = []
        job_work, served = 0, set[str]()
        while len(placements) < MAX_PLACEMENTS and job_work < _MAX_JOB_WORK:
            if not (open_lines := [each for each in self._lines.values() if each.tickets and each.room]):
                break
            line = min(open_lines, key=lambda each: each.tickets[0])
            running, _, submitted_at, name = ticket = line.tickets[0]
            if name not in queues:
                queues[name] = self._matches(view, line, name)
            match = next(queues[name], None)
            self._leave_line(name)
            if match is None:
                passed.append((line, ticket))
                continue
            placements.append(match)
            job_work += 0 if name in served else _work_for_job(view, name)
            served.add(name)
            turn = self._node_turns[match[1]] = self._job_turns[name] = next(self._turns)
            self._set_node(match[1], with_task(self._nodes[match[1]], line.spec), self._spaces[match[1]])
            self._join_line(line, (running + 1, turn, submitted_at, name))
        for line, ticket in passed:
            self._join_line(line, ticket)
        for shape in [shape for shape, line in self._lines.items() if not line.tickets][:-_IDLE_LINES_KEPT]:
            del self._lines[shape]
        return placements

    def _matches(self, view: View, line: _Line, name: str) -> Iterator[tuple[Task, str]]:
        """Each is looked for only when it is asked for, so it sees the placements before it."""
        if (job := view.get(jobs.jobs, name)) is None:  # It was removed while the planner paused.
            return
        left = allowance(view, job)
        siblings = _siblings(view, job) if job.rollout else None
        for _, task in view.find(tasks.placeable, name, job.iteration):
            if task.only_on:
                node_id = task.only_on if task.only_on in line.ranks else None
            elif job.disks:
                node_id = self._near_disks(view, line, job)
            elif siblings is not None:
                node_id = _apart(line, siblings)
            else:
                must_yield = self._waiting[name][1][0] > 0
                allowed = (each for *_, each in line.room if not (must_yield and self._is_reserved(view, each)))
                node_id = next(allowed, None)
            if not left or not (node_id or task.only_on):
                return
            if node_id:
                left -= 1
                yield task, node_id

    def _near_disks(self, view: View, line: _Line, job: jobs.JobRecord) -> str | None:
        """A node that has lacked a shared disk's path is tried again only if there is no other."""
        if disk_queue.obstacle(view, job):
            return None
        if home := disk_queue.home_of(view, job.disks):
            return home if home in line.ranks else None
        lacking = {node_id for name in job.disks for node_id, _ in disks.resolve(view, name).lacking}
        if all(node.id in lacking for node in self._nodes.values() if is_eligible(node, line.spec)):
            lacking.clear()
        return next((node_id for *_, node_id in line.room if node_id not in lacking), None)

    def _is_reserved(self, view: View, node_id: str) -> bool:
        """Small tasks would refill each gap before a large one fits. So jobs that have some running leave it a node."""
        for line in self._lines.values():
            if not line.is_starved or (line.reserved and not self._could_be_emptied(view, line, line.reserved)):
                line.reserved = None
            if line.is_starved and not line.reserved and self._could_be_emptied(view, line, node_id):
                line.reserved = node_id
            if line.reserved == node_id:
                return True
        return False

    def _could_be_emptied(self, view: View, line: _Line, node_id: str) -> bool:
        """Whether the line's task would fit, were it not for the jobs that keep asking for more."""
        node = self._nodes.get(node_id)
        if node is None or refusal(node, line.spec, self._spaces[node_id]) is not Refusal.NO_ROOM:
            return False
        staying = (task for _, task in view.find(tasks.live_by_node, node_id) if task.job not in self._waiting)
        room = node.capacity
        for task in staying:
            room -= jobs.spec_of(view, task.job, task.iteration).needs
        return line.spec.needs.fits_in(room)

    def _set_node(self, node_id: str, node: Node | None, space: DiskSpace | None) -> None:
        if (node, space) == (self._nodes.get(node_id), self._spaces.get(node_id)):
            return
        if node:
            self._nodes[node_id], self._spaces[node_id] = node, space
        else:
            del self._nodes[node_id], self._spaces[node_id]
            self._node_turns.pop(node_id, None)
        for line in self._lines.values():
            line.rerank(node_id, node, space, self._node_turns.get(node_id, 0))

    def _line_for(self, spec: JobSpec) -> _Line:
        shape = demands(spec)
        if shape not in self._lines:
            self._lines[shape] = line = _Line(replace(spec, files=(), items=(), env=()))
            for node_id, node in self._nodes.items():
                line.rerank(node_id, node, self._spaces[node_id], self._node_turns.get(node_id, 0))
        return self._lines[shape]

    def _join_line(self, line: _Line, ticket: Ticket) -> None:
        line.tickets.add(ticket)
        self._waiting[ticket[-1]] = line, ticket

    def _leave_line(self, name: str) -> None:
        if place := self._waiting.pop(name, None):
            place[0].tickets.remove(place[1])


def _work_for_job(view: View, name: str) -> int:
    """What the gate does once for each job in a plan, counted in jobs with no disks."""
    return 1 + 4 * len(jobs.resolve(view, name).disks)


def _siblings(view: View, job: jobs.JobRecord) -> Counter[str | None]:
    """Where a service has the tasks that are to stay."""
    live = (task for _, task in view.find(tasks.unstopped, job.name))
    return Counter(task.node for task in live if job.rollout and task.template == job.rollout.template)


def _apart(line: _Line, siblings: Counter[str | None]) -> str:
    """The least loaded of the nodes that have the fewest of them, so that one node's loss takes the fewest."""
    best = min((node_id for *_, node_id in line.room.islice(stop=len(siblings) + 1)), key=siblings.__getitem__)
    siblings[best] += 1
    return best

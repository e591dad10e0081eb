"""Keeps room free for a task that fits on no node now. Without that, small tasks would refill each gap first.

A job that the scheduler could not serve may reserve a node against the jobs that come after it. It does so only when
one of those is about to be given room there, and only if its own task would fit once the node's batch tasks had ended.
So nothing is kept idle for a task that can never fit. A job that waits for its inputs, its disks or its concurrency is
not served at all, and reserves nothing.

Once a node is reserved, it is also kept from the jobs of the same priority whose turn comes first. Otherwise they would
refill it whenever its emptying had left their user with the fewest running tasks.

A later task may still go on a reserved node if it leaves enough of everything that it takes, as a task without a GPU
does on a node that is reserved for its GPUs.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from statemachine.kernel import View
from statemachine.model import devices
from statemachine.model.cluster.nodes import Node
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.scheduling.eligibility import Refusal, has_room, without_task

_NEVER, _LATER, _SOON = range(3)
"""How soon a node would have room for a blocked job's task, if it were given no other."""


class BlockedJob(NamedTuple):
    """A job with a task to place, for which the scheduler found no node."""

    name: str
    spec: JobSpec
    priority: int
    running: int
    tasks: int
    """The number of its tasks that could be placed if there were room."""
    since: float
    """The Unix time at which its first waiting task was created."""
    only_on: Collection[str] | None
    """The IDs of the nodes that its tasks are tied to, by their disks or as a global job's, or None."""


class Reservations:
    """The nodes that are being emptied, each for one blocked job.

    `nodes` and `refusal` give the scheduler's current picture of the nodes. `is_waiting` says whether a job has more
    tasks to place.
    """

    def __init__(
        self,
        nodes: Mapping[str, Node],
        refusal: Callable[[str, JobSpec], Refusal | None],
        is_waiting: Callable[[str], bool],
    ) -> None:
        self._nodes, self._refusal, self._is_waiting = nodes, refusal, is_waiting
        self._holders: dict[str, BlockedJob] = {}
        self._reserved: dict[str, list[str]] = {}
        """The IDs of the nodes of each job in `_holders`."""
        self._blocked: list[BlockedJob] = []
        self._outlooks: dict[tuple[str, str], int] = {}

    def begin_plan(self) -> None:
        self._blocked, self._outlooks = [], {}

    def release(self, name: str) -> None:
        """Free the nodes of a job that has changed or has been served. It may reserve them again."""
        for node_id in self._reserved.pop(name, ()):
            del self._holders[node_id]

    def add(self, job: BlockedJob) -> None:
        """Let a job reserve nodes against those that are served after it in this plan."""
        self._blocked.append(job)
        for node_id in [each for each in self._reserved.get(job.name, ()) if not self._is_full(each, job)]:
            self._free(node_id)

    def forbid(self, view: View, node: Node, spec: JobSpec, priority: int) -> bool:
        """Return whether a task of this spec must stay off `node`, which is reserved now if a blocked job needs it."""
        holder = self._holders.get(node.id)
        if holder and holder.spec is not spec and self._outranks(view, holder, node, spec, priority):
            return True
        for job in self._blocked:
            if not (self._outranks(view, job, node, spec, priority) and self._is_full(node.id, job)):
                continue
            reserved = self._reserved.get(job.name, [])
            if node.id not in reserved and len(reserved) >= (job.tasks if job.priority > priority else 1):
                worst = min(reserved, key=lambda each: self._outlook(view, job, self._nodes[each]))
                if self._outlook(view, job, self._nodes[worst]) >= self._outlook(view, job, node):
                    continue
                self._free(worst)
            self._free(node.id)
            self._holders[node.id] = job
            self._reserved.setdefault(job.name, []).append(node.id)
            return True
        return False

    def _free(self, node_id: str) -> None:
        if holder := self._holders.pop(node_id, None):
            self._reserved[holder.name].remove(node_id)

    def _is_full(self, node_id: str, job: BlockedJob) -> bool:
        return self._refusal(node_id, job.spec) is Refusal.NO_ROOM

    def _outranks(self, view: View, job: BlockedJob, node: Node, spec: JobSpec, priority: int) -> bool:
        """Return whether a blocked job has reason to keep a task of this spec and priority off a node.

        Within a priority, it is not worth idling a node for a job that runs already, or beside a task that may run for
        days.
        """
        is_urgent = job.priority > priority
        if not (is_urgent or (job.priority == priority and not job.running)) or not _competes(node, spec, job.spec):
            return False
        return self._outlook(view, job, node) >= (_LATER if is_urgent else _SOON)

    def _outlook(self, view: View, job: BlockedJob, node: Node) -> int:
        if (key := (job.name, node.id)) not in self._outlooks:
            self._outlooks[key] = self._work_out_outlook(view, job, node)
        return self._outlooks[key]

    def _work_out_outlook(self, view: View, job: BlockedJob, node: Node) -> int:
        """Expect a task to end soon if more of its job are waiting, or if it has overtaken the blocked job."""
        is_usable = job.only_on is None or node.id in job.only_on
        if not is_usable or self._refusal(node.id, job.spec) not in (None, Refusal.NO_ROOM):
            return _NEVER
        soon = later = node
        for _, task in view.find(tasks.live_by_node, node.id):
            if task.is_prefetched or (task.template and not task.stop):
                continue
            held = jobs.spec_of(view, task.job, task.iteration), devices.granted_to(view, task.id)
            later = without_task(later, *held)
            if task.stop or self._is_waiting(task.job) or (task.placed_at or 0) > job.since:
                soon = without_task(soon, *held)
        return _SOON if has_room(soon, job.spec) else _LATER if has_room(later, job.spec) else _NEVER


def _competes(node: Node, spec: JobSpec, blocked: JobSpec) -> bool:
    """Return whether a task of `spec` would take something of which the node would then lack a blocked task's share."""
    free, taken, wanted = node.free, spec.needs, blocked.needs
    if taken.millicores and taken.millicores + wanted.millicores > free.millicores:
        return True
    if taken.memory and taken.memory + wanted.memory > free.memory:
        return True
    if spec.gpus and blocked.gpus and spec.gpus + blocked.gpus > len(node.free_gpus(blocked.gpus)):
        return True
    shared = tuple((name, count + dict(blocked.counted).get(name, 0)) for name, count in spec.counted)
    return devices.first_lacking(shared, node.free_counted) is not None

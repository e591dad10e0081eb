"""Keeps room free for a task that fits on no node now. Without that, small tasks would refill each gap first.

A job that the scheduler could not serve may reserve a node against the jobs that come after it. It does so only when
one of those is about to be given room there, and only if its own task would fit once the node's batch tasks had ended.
So nothing is kept idle for a task that can never fit. A job that waits for its inputs, its disks or its concurrency is
not served at all, and reserves nothing.

A later task may still go on a reserved node if it leaves enough of everything that it takes, as a task without a GPU
does on a node that is reserved for its GPUs.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from statemachine.kernel import View
from statemachine.model import devices
from statemachine.model.cluster.nodes import Node
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.scheduling.eligibility import has_room, without_task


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
    """The nodes that are being emptied, for each blocked job.

    `is_full` says whether a node refuses a spec only for lack of room, and `is_waiting` whether a job has more tasks
    to place.
    """

    def __init__(self, is_full: Callable[[str, JobSpec], bool], is_waiting: Callable[[str], bool]) -> None:
        self._is_full, self._is_waiting = is_full, is_waiting
        self._reserved: dict[str, list[str]] = {}
        self._earlier: dict[str, list[str]] = {}
        self._blocked: list[BlockedJob] = []
        self._outlooks: dict[tuple[str, str], int] = {}

    def begin_plan(self) -> None:
        """Forget which jobs are blocked. One that is blocked again keeps the nodes that it has reserved."""
        self._earlier = {name: ids for name, ids in (self._earlier | self._reserved).items() if self._is_waiting(name)}
        self._reserved, self._blocked, self._outlooks = {}, [], {}

    def add(self, job: BlockedJob) -> None:
        """Let a job reserve nodes against those that are served after it in this plan."""
        self._blocked.append(job)
        self._reserved[job.name] = [each for each in self._earlier.get(job.name, ()) if self._is_full(each, job.spec)]

    def forbid(self, view: View, node: Node, spec: JobSpec, priority: int, nodes: dict[str, Node]) -> bool:
        """Return whether a task of this spec must stay off `node`, which is reserved now if a blocked job needs it."""
        for job in self._blocked:
            is_urgent = job.priority > priority
            if (job.running and not is_urgent) or not _competes(node, spec, job.spec):
                continue
            # Within a priority, it is not worth idling a node beside a task that may run for days.
            least = _LATER if is_urgent else _SOON
            if (outlook := self._outlook(view, job, node)) < least:
                continue
            if node.id in (reserved := self._reserved[job.name]):
                return True
            if len(reserved) >= (job.tasks if is_urgent else 1):
                worst = min(reserved, key=lambda each: self._outlook(view, job, nodes[each]))
                if self._outlook(view, job, nodes[worst]) >= outlook:
                    continue
                reserved.remove(worst)
            reserved.append(node.id)
            return True
        return False

    def _outlook(self, view: View, job: BlockedJob, node: Node) -> int:
        if (key := (job.name, node.id)) not in self._outlooks:
            self._outlooks[key] = self._work_out_outlook(view, job, node)
        return self._outlooks[key]

    def _work_out_outlook(self, view: View, job: BlockedJob, node: Node) -> int:
        """Return how soon a node would have room for the job's task, if it were given no other.

        A task is expected to end soon if more tasks of its job are waiting, or if it has overtaken the blocked job.
        """
        if (job.only_on is not None and node.id not in job.only_on) or not self._is_full(node.id, job.spec):
            return _NEVER
        soon = later = node
        for _, task in view.find(tasks.live_by_node, node.id):
            if task.template and not task.stop:
                continue
            held = jobs.spec_of(view, task.job, task.iteration), devices.granted_to(view, task.id)
            later = without_task(later, *held)
            if task.stop or self._is_waiting(task.job) or (task.placed_at or 0) > job.since:
                soon = without_task(soon, *held)
        return _SOON if has_room(soon, job.spec) else _LATER if has_room(later, job.spec) else _NEVER


_NEVER, _LATER, _SOON = range(3)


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

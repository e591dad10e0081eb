"""Chooses how many tasks to prefetch to which nodes. `jobs/prefetching.py` explains prefetched tasks.

Like the scheduler's, these choices are only preferences. Tasks are prefetched only while a job's latest ones have been
short, and only to a node that no other job is waiting for.
"""

from collections import Counter
from collections.abc import Callable, Iterable

from statemachine.kernel import View
from statemachine.model.cluster import nodes
from statemachine.model.cluster.nodes import Node
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.scheduling import ready_gate
from statemachine.model.scheduling.eligibility import has_room

_SAMPLE = 4
"""The number of a job's latest tasks by which the length of its next ones is judged."""
_SECONDS_AHEAD = 0.1
"""How much work is prefetched for each of a node's turns. Nothing is for a job whose tasks take longer than that."""
_MOST_PER_TURN = 32


def plan(
    view: View, names: Iterable[str], node_ids: Iterable[str], is_awaited: Callable[[Node], bool]
) -> tuple[tuple[str, str, int], ...]:
    """Return the arguments of `ready_gate.prefetch` for these changed jobs and nodes.

    `is_awaited` says whether some job is waiting for room that a node could give it.
    """
    depths = {name: depth for name in names if (job := view.get(jobs.jobs, name)) and (depth := _depth(view, job))}
    wanted, left = [], tasks.TASKS_PER_STEP
    for node_id in node_ids if depths else ():
        node = view.get(nodes.nodes, node_id)
        if node is None or not ready_gate.can_hold_back(node) or is_awaited(node):
            continue
        lacking = Counter[str]()
        for _, task in view.find(tasks.live_by_node, node_id):
            if task.job in depths:
                lacking[task.job] += -1 if task.is_prefetched else depths[task.job]
        for name, count in lacking.items():
            if count > 0 and has_room(node, jobs.current_spec(view, jobs.resolve(view, name))):
                wanted.append((name, node_id, min(count, left)))
                if (left := left - count) <= 0 or len(wanted) == ready_gate.PREFETCHES_AT_ONCE:
                    return tuple(wanted)
    return tuple(wanted)


def _depth(view: View, job: jobs.JobRecord) -> int:
    """Return how many of a job's tasks to prefetch for each turn that a node has."""
    if job.ended < _SAMPLE or not ready_gate.may_prefetch(view, job):
        return 0
    seconds = 0.0
    for _, task in view.find(tasks.by_ordinal, job.name, job.iteration, start=(job.ended - _SAMPLE,)):
        if task.started_at is None or task.ended_at is None:
            return 0
        seconds += (task.ended_at - task.started_at) / _SAMPLE
    return int(_SECONDS_AHEAD / max(seconds, _SECONDS_AHEAD / _MOST_PER_TURN))

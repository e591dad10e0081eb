"""Finds the job that another one waits behind, for `job why`.

The scheduler's order and reservations are in the leader's memory, so this works them out from the state. It looks at a
bounded number of jobs.
"""

from itertools import islice

from statemachine.kernel import View
from statemachine.model.cluster import disk_space, nodes
from statemachine.model.disks import queue as disk_queue
from statemachine.model.jobs import records as jobs
from statemachine.model.jobs.records import JobRecord
from statemachine.model.reasons import Reason
from statemachine.model.scheduling import confinement
from statemachine.model.scheduling.eligibility import Refusal, demands, is_eligible, refusal
from statemachine.model.scheduling.ready_gate import allowance

_JOBS_EXAMINED, _DEMANDS_EXAMINED = 1000, 3


def reason(view: View, job: JobRecord) -> Reason | None:
    """Return which other job comes before this one at a node that both could use, or None if none is found."""
    if not _waits_for_node(view, job):
        return None
    spec = confinement.spec_to_place(view, job)
    waiting = (each for _, each in view.find(jobs.active) if each.queued > each.delayed and each.name != job.name)
    ranked = ((jobs.current_spec(view, each).priority, each) for each in islice(waiting, _JOBS_EXAMINED))
    ahead = [(level, each) for level, each in ranked if (level, job.running) >= (spec.priority, each.running)]
    usable = [node for node in view.values(nodes.nodes) if is_eligible(node, spec)] if ahead else []
    with_room = [node for node in usable if not refusal(node, spec, view.get(disk_space.by_node, node.id))]
    seen: set[object] = set()
    for level, other in sorted(ahead, key=lambda pair: (-pair[0], pair[1].running, pair[1].submitted_at)):
        theirs = confinement.spec_to_place(view, other)
        if demands(theirs) in seen or not _waits_for_node(view, other):
            continue
        if any(refusal(node, theirs, None) in (None, Refusal.NO_ROOM) for node in usable):
            if level > spec.priority:
                return Reason("behind_other_job", f"it waits behind job {other.name}, which has priority {level}")
            if not other.running and any(refusal(node, theirs, None) is Refusal.NO_ROOM for node in with_room):
                return Reason("behind_other_job", f"it waits behind job {other.name}, for which room is kept free")
            return Reason("taking_turns", f"it takes turns with job {other.name}, which has the same priority")
        seen.add(demands(theirs))
        if len(seen) == _DEMANDS_EXAMINED:
            break
    return None


def _waits_for_node(view: View, job: JobRecord) -> bool:
    return allowance(view, job) > 0 and not (job.disks and disk_queue.obstacle(view, job))

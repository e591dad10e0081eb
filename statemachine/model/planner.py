"""The leader's hook that notices due work and picks nodes. It only prefers: the commands decide."""

from collections import deque

from statemachine.kernel.app import App
from statemachine.kernel.hooks import AsyncLeadership
from statemachine.kernel.views import View
from statemachine.model import jobs, nodes, reconciler, sessions, tasks
from statemachine.model.nodes import Node
from statemachine.model.placement import place, refusal, with_task

app = App("raftctl.planner")

MAX_PLACEMENTS = 256


def plan(view: View, turns: dict[str, int]) -> tuple[tuple[str, str], ...]:
    """Pair queued tasks with nodes. Jobs take turns, and each task goes to the least loaded node that may have it.

    `turns` counts what each node has been given, to break ties.
    """
    waiting = [job for _, job in view.find(jobs.active) if job.queued and not job.state.is_final]
    queues = deque(
        (jobs.spec_of(view, job.name, job.iteration), view.find(tasks.queued, job.name))
        for job in sorted(waiting, key=lambda job: (job.running, job.submitted_at))
    )
    candidates = dict(view.items(nodes.nodes)) if queues else {}
    placements: list[tuple[str, str]] = []

    def load(node: Node) -> tuple[float, int]:
        return node.used.millicores / node.capacity.millicores, turns.get(node.id, 0)

    while queues and len(placements) < MAX_PLACEMENTS:
        spec, queue = queues.popleft()
        row = next(queue, None)
        best = row and min((node for node in candidates.values() if not refusal(node, spec)), key=load, default=None)
        if row and best:
            placements.append((row[0], best.id))
            candidates[best.id] = with_task(best, spec)
            turns[best.id] = turns.get(best.id, 0) + 1
            queues.append((spec, queue))
    return tuple(placements)


@app.while_leader
async def plan_work(leader: AsyncLeadership) -> None:
    turns: dict[str, int] = {}
    # The nodes' renewals are when it looks again at jobs that the quota holds back.
    async for _ in leader.changes(jobs.jobs, nodes.nodes, sessions.sessions):
        for node_id, _node in list(leader.view.find(nodes.stranding_tasks)):
            await leader.call(reconciler.evict, node_id)
        for name in [name for name, job in leader.view.find(jobs.active) if reconciler.has_work(leader.view, job)]:
            await leader.call(reconciler.reconcile, name)
        if placements := plan(leader.view, turns):
            await leader.call(place, placements)

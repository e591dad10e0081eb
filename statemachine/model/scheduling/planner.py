"""The leader hook that drives scheduling and reconciliation.

It wakes when a job, a node or a disk changes, and looks only at what changed. It proposes placements to the READY gate,
marks the tasks of nodes that are gone as lost, and proposes `reconcile` for the jobs that have work to do.
"""

from collections.abc import Iterator

from statemachine.kernel import App, AsyncLeadership, View
from statemachine.kernel.hooks import read_in_slices
from statemachine.kernel.views import is_full
from statemachine.model.cluster import disk_space, nodes, record as cluster
from statemachine.model.disks import leases, queue as disk_queue, records as disks
from statemachine.model.jobs import iterations, outages, reconciler, records as jobs
from statemachine.model.kv import sessions
from statemachine.model.scheduling import confinement, prefetcher
from statemachine.model.scheduling.ready_gate import place, prefetch
from statemachine.model.scheduling.scheduler import Scheduler
from statemachine.model.services import endpoints

app = App("raftctl.planner")


@app.while_leader
async def plan_work(leader: AsyncLeadership) -> None:
    """Propose placements and reconciler steps whenever the state that they depend on changes."""
    scheduler, conditions = Scheduler(), None
    ports: list[str] = []
    # Sessions are watched so that the hook wakes at each renewal, and notices when the state is under its quota again.
    watched = jobs.jobs, nodes.nodes, disk_space.by_node, endpoints.publications, sessions.sessions, confinement.setting
    disk_tables = disks.disks, disks.volumes, leases.leases, disks.waiters
    async for changes in leader.changed_keys(*watched, *disk_tables):
        changed_jobs, changed_nodes, changed_spaces, changed_ports, _, _, *changed_disks = changes
        changed_nodes += changed_spaces
        view = leader.view
        if conditions != (conditions := _conditions(view)):
            changed_jobs += (name for name, _ in view.find(jobs.active))
        if changed_ports and ports != (ports := [port for port, _ in view.items(endpoints.publications)]):
            changed_jobs += (name for name, job in view.find(jobs.active) if job.rollout)
        if any(changed_disks) or any((job := view.get(jobs.jobs, name)) and job.disks for name in changed_jobs):
            changed_jobs += await read_in_slices(leader, disk_queue.first_in_queues)
            changed_jobs += _jobs_blocking_moves(view)
        if not (changed_jobs or changed_nodes):
            continue
        for node_id in changed_nodes:
            scheduler.note_node(view, node_id)
            await leader.pause()
        for name in (names := dict.fromkeys(changed_jobs)):
            scheduler.note_job(view, name)
            await leader.pause()
        if placements := scheduler.plan(view):
            await leader.call(place, tuple((task.id, node_id) for task, node_id in placements))
            for node_id in dict.fromkeys(node_id for _, node_id in placements):
                scheduler.note_node(view, node_id)
            for name in dict.fromkeys(task.job for task, _ in placements):
                scheduler.note_job(view, name)
        if wanted := prefetcher.plan(view, names, dict.fromkeys(changed_nodes), scheduler.is_awaited):
            await leader.call(prefetch, wanted)
        names |= dict.fromkeys(scheduler.awaited)
        for node_id in outages.nodes_to_review(view, names):
            await leader.call(reconciler.mark_lost, node_id)
        due = []
        for name in names:
            if (job := view.get(jobs.jobs, name)) and reconciler.has_work(view, job):
                due.append(name)
            await leader.pause()
        for batch in reconciler.batches(view, due):
            await leader.call(reconciler.reconcile, batch)


def _conditions(view: View) -> tuple[object, ...]:
    """Return the facts about the whole cluster whose change may let any waiting job go on."""
    unread = max(iterations.totals(view).unread_bytes, iterations.budget(view))
    return cluster.get(view).node_changes, is_full(view), cluster.is_on_hold(view), unread


def _jobs_blocking_moves(view: View) -> Iterator[str]:
    """Yield the jobs that hold a lease on a disk which is waiting to be moved."""
    return (lease.job for name, _ in view.find(disks.moving) if (lease := view.get(leases.leases, name)))

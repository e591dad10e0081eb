"""The READY gate: the `place` command, which is the only way that a task is assigned to a node.

The leader's scheduler plans from a state that may be out of date by the time its plan commits, and a former leader's
plan may arrive late. So a plan is only a proposal. Every replica checks each of its placements against the current
state, and skips those that no longer hold. The planner then tries those tasks again.

Whoever planned it, a placement is applied only if all of these are true:

- The node is READY, is not cordoned or being removed, has a concrete address, matches the job's constraints and has
  room (`eligibility.refusal`). The task's GPUs are chosen here, from those that no live task holds.
- If the node is a manager and the task is an operator's, the task is isolated from the node's files (`confinement.py`).
- The task is pending, so no task is placed twice. It belongs to the job's current iteration, is not waiting out a
  back-off or for its inputs, and is not pinned to another node.
- The job has not ended, or is recomputing lost results. It runs fewer tasks than its concurrency allows.
- If the job has disks, they are free, the job is first in their queues, and the node has the local ones. The leases are
  granted in the same transaction.
"""

from msgspec.structs import replace

from statemachine.kernel import App, Transaction, View
from statemachine.model import devices, events
from statemachine.model.cluster import disk_space, nodes
from statemachine.model.cluster.nodes import Node
from statemachine.model.disks import leases, queue as disk_queue
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.jobs.records import JobRecord, JobState
from statemachine.model.jobs.tasks import Task, TaskState
from statemachine.model.scheduling import confinement
from statemachine.model.scheduling.eligibility import refusal, with_task

app = App("raftctl.placement")


def allowance(view: View, job: JobRecord) -> int:
    """Return how many of a job's queued tasks may be placed now, given its concurrency and their back-offs."""
    if not job.may_place or job.queued <= job.delayed:
        return 0
    return max(0, min(job.queued - job.delayed, jobs.concurrency(view, jobs.current_spec(view, job)) - job.running))


@app.command(name="place", quota=False)
def place(tx: Transaction, placements: tuple[tuple[str, str], ...]) -> int:
    """Apply each (task ID, node ID) placement that the rules still allow, and return how many were applied."""
    gate = _Gate(tx)
    placed: dict[str, list[str]] = {}
    for task_id, node_id in placements:
        if task := gate.place(task_id, node_id):
            placed.setdefault(task.job, []).append(gate.nodes[node_id].name)
    gate.save()
    for job, names in placed.items():
        count = f"{len(names)} task{'s' * (len(names) > 1)}"
        events.record(
            tx, "placement", job, f"has {count} placed on {', '.join(sorted(set(names)))}", code="tasks_placed"
        )
    return sum(map(len, placed.values()))


class _Gate:
    """Checks and applies the placements of one `place` command.

    Each placement counts against its job and its node at once, but those records are written only once, by `save`.
    """

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self.jobs: dict[str, JobRecord] = {}
        self.nodes: dict[str, Node] = {}

    def place(self, task_id: str, node_id: str) -> Task | None:
        """Assign the task to the node and return it, or return None if a rule forbids that."""
        tx = self._tx
        task, node = tx.get(tasks.tasks, task_id), self.nodes.get(node_id) or tx.get(nodes.nodes, node_id)
        if task is None or node is None or not task.may_become(TaskState.ASSIGNED):
            return None
        job, spec = self.jobs.get(task.job) or jobs.resolve(tx, task.job), jobs.spec_of(tx, task.job, task.iteration)
        is_its_turn = task.iteration == job.iteration and not task.is_delayed and allowance(tx, job) > 0
        if not is_its_turn or task.only_on not in (None, node_id):
            return None
        if refusal(node, spec := confinement.for_placement(tx, spec), tx.get(disk_space.by_node, node_id)):
            return None
        if spec.disks:
            if disk_queue.obstacle(tx, job) or disk_queue.home_of(tx, job.disks) not in (None, node_id):
                return None
            leases.grant(tx, task, node_id, job.disks)
        confinement.note_placement(tx, node, spec)
        tx.put(tasks.tasks, task_id, replace(task, node=node_id, state=TaskState.ASSIGNED, placed_at=tx.now, near=None))
        state = job.state if job.recomputing else JobState.RUNNING
        self.jobs.pop(job.name, None)  # This keeps the jobs in the order of their last placements.
        self.jobs[job.name] = replace(job, queued=job.queued - 1, running=job.running + 1, state=state)
        self.nodes[node_id] = with_task(node, spec)
        if spec.gpus:
            tx.put(devices.grants, task_id, devices.Grant(self.nodes[node_id].held_gpus[-spec.gpus :]))
        return task

    def save(self) -> None:
        for job in self.jobs.values():
            jobs.save(self._tx, job)
        jobs.record_turns(self._tx, self.jobs)
        for node in self.nodes.values():
            nodes.save(self._tx, node)

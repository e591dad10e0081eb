"""The input gate: the leader hook that decides when a held task may be placed, and has lost results recomputed.

The gate reads the producers' tasks in the leader's memory, a few at a time, so no command's work grows with the size of
a producer. An input with `slots: same` costs one look-up for each task. Any other input is surveyed once for all of the
consumer's tasks, and again only if a node that has some of it goes away, or a task fails to read it.

A release is only a forecast, since a node may die the next moment. The task's node then gives the task back.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import chain

from statemachine.kernel import SECOND, App, AsyncLeadership, Steps, View
from statemachine.kernel.hooks import read_in_slices
from statemachine.model.cluster import nodes, record as cluster
from statemachine.model.inputs import commands, lineage, restarts, results, sources
from statemachine.model.inputs.commands import Decision
from statemachine.model.inputs.recomputations import recomputations
from statemachine.model.inputs.results import Assessor, Obstacle
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.jobs.records import Iteration, JobRecord, Source
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.jobs.tasks import MAX_TEXT, TASKS_PER_STEP, Task
from statemachine.model.kv import sessions

app = App("raftctl.input_gate")

_RECHECK_INTERVAL = SECOND
"""The least time between two looks at tasks that wait only for time to pass, such as a producer's `lost_after`."""

_SURVEYED_AT_ONCE = 10_000
"""The most slots of one producer that are looked up before the gate turns to other jobs."""

_recomputing = jobs.jobs.index("recomputing", lambda job: bool(job.recomputing) or None)


@app.while_leader
async def release_held_tasks(leader: AsyncLeadership) -> None:
    """Propose a decision for each held task when it is created, and whenever something that it waits for changes."""
    consumers: dict[str, _Consumer] = {}
    view, node_changes, checked_at = leader.view, None, leader.view.clock
    # Sessions are watched so that the hook wakes at each renewal, which advances the cluster clock.
    async for changed, _, _ in leader.changed_keys(jobs.jobs, nodes.nodes, sessions.sessions):
        is_due = node_changes != (node_changes := cluster.get(view).node_changes)
        if is_due := is_due or view.clock >= checked_at + _RECHECK_INTERVAL:
            checked_at = view.clock
        names = dict.fromkeys(changed)
        woken = [name for name, each in consumers.items() if each.awaits and (is_due or each.awaits & names.keys())]
        decisions: list[Decision] = []
        for name in names | dict.fromkeys(woken):
            if (job := view.get(jobs.jobs, name)) is None or not job.may_place:
                consumers.pop(name, None)
            elif any(view.find(tasks.held, name, job.iteration)):
                consumer = consumers.setdefault(name, _Consumer())
                decided, lost = await read_in_slices(leader, consumer.examine, job)
                decisions += decided
                if consumer.restart:
                    await leader.call(restarts.restart, *consumer.restart)
                for producer, attempts in lost.items():
                    await leader.call(commands.recompute, producer, tuple(attempts.items()), consumer.is_operator)
            await leader.pause()
        for start in range(0, len(decisions), TASKS_PER_STEP):
            await leader.call(commands.decide, tuple(decisions[start : start + TASKS_PER_STEP]))
        for name, job in list(view.find(_recomputing)) if changed else ():
            if commands.is_recomputing_in_vain(view, job):
                await leader.call(commands.stop_recomputing, name)


@dataclass
class _Survey:
    """Where some of one producer's results were when they were last looked at."""

    unseen: range
    """The slots that have not been looked at yet."""
    failed_reads: int = 0
    on_nodes: Counter[str] = field(default_factory=Counter)
    """The number of readable results on each node."""
    unreadable: list[int] = field(default_factory=list)
    """The slots whose results could not be read."""


class _Consumer:
    """What the gate remembers about one job with inputs, between its looks at the job's held tasks."""

    def __init__(self) -> None:
        self.awaits: set[str] = set()
        """The names of the producers whose results some held task waits for."""
        self.is_operator = False
        self.restart: tuple[restarts.Plan, str, int] | None = None
        """The arguments for `restarts.restart`, if the last look found outdated jobs that may be restarted."""
        self._version = 0
        """The highest version of a result for which it is settled whether any job is outdated."""
        self._bound_at: int | None = None
        self._mix: str | None = None
        self._surveys: dict[Source, _Survey] = {}
        self._assessors: dict[Source, Assessor] = {}
        self._obstacles: dict[tuple[Source, int], list[Obstacle]] = {}

    def examine(self, view: View, job: JobRecord) -> Steps[tuple[list[Decision], dict[str, dict[str, int]]]]:
        """Return the decisions that change a held task and, by producer, the arguments for `commands.recompute`."""
        iteration, spec = jobs.iteration_of(view, job), jobs.current_spec(view, job)
        if self._bound_at != iteration.bound_at:
            self._bound_at, self._surveys, self._version = iteration.bound_at, {}, 0
            self._mix = yield from sources.find_mixed_runs(view, iteration)
        self.awaits, self.is_operator = set(), bool(spec.operator_role)
        self._assessors = {each: Assessor(view, each, is_operator=self.is_operator) for each in iteration.sources}
        self._obstacles, self.restart = {}, None
        unsettled = [] if self._mix else (yield from self._examine_lineage(view, job, iteration))
        decisions, lost = [], dict[str, dict[str, int]]()
        for _, task in view.find(tasks.held, job.name, job.iteration):
            obstacles, near = yield from self._examine_task(view, iteration, spec, task)
            obstacles = unsettled if self.restart else obstacles or unsettled
            if fatal := next((each for _, each in obstacles if each.action == "fail"), None):
                decisions.append(Decision(task.id, "fail", fatal.reason))
            elif not obstacles:
                decisions.append(Decision(task.id, "release", near=near, inputs_version=self._version))
            else:
                if (reason := obstacles[0][1].reason[:MAX_TEXT]) != task.reason:
                    decisions.append(Decision(task.id, "wait", reason))
                for producer, each in obstacles:
                    self.awaits.add(producer)
                    if each.action == "recompute":
                        lost.setdefault(producer, {})[each.result] = each.attempt
            yield
        return decisions, {name: attempts for name, attempts in lost.items() if _has_room(jobs.resolve(view, name))}

    def _examine_lineage(self, view: View, job: JobRecord, iteration: Iteration) -> Steps[list[tuple[str, Obstacle]]]:
        """Decide what to do about outdated jobs, and return what all held tasks must wait for meanwhile."""
        traced = yield from lineage.trace(view, iteration)
        if traced.version <= self._version:
            return []
        if not (outdated := (yield from lineage.find_outdated(view, job, traced))):
            self._version = traced.version
            return []
        certain = [each for each in outdated if each.is_certain]
        reader, change, _ = (certain or outdated)[0]
        if certain:
            if isinstance(planned := (yield from restarts.plan(view, job, certain)), str):
                self._mix = planned
            else:
                self.restart = planned, change.job, change.slot
        reason = f"{restarts.describe(change)}, so it waits for job {reader.job}, which may have read the earlier ones"
        return [(reader.job, Obstacle("wait", reason))]

    def _examine_task(
        self, view: View, iteration: Iteration, spec: JobSpec, task: Task
    ) -> Steps[tuple[list[tuple[str, Obstacle]], str | None]]:
        """Return the obstacles to a task's inputs, each with its producer, and the node with the most of its inputs."""
        if self._mix:
            return [("", Obstacle("fail", self._mix))], None
        since = mark.token if (mark := view.get(recomputations, task.id)) else iteration.bound_at
        obstacles: list[tuple[str, Obstacle]] = []
        on_nodes = Counter[str]()
        for name, is_same_slot in dict.fromkeys((each.job, each.is_same_slot) for each in spec.inputs):
            if (source := sources.source_of(iteration, name)) is None:
                found = [results.removed(name)]
            elif is_same_slot:
                own = _Survey(range(task.slot, task.slot + 1), on_nodes=on_nodes)
                found = yield from self._advance(view, source, since, own)
            else:
                found = yield from self._examine_all(view, source, since)
                on_nodes.update(self._surveys[source].on_nodes)
            obstacles += ((name, each) for each in found)
        return obstacles, max(on_nodes, key=on_nodes.__getitem__, default=None)

    def _examine_all(self, view: View, source: Source, since: int) -> Steps[list[Obstacle]]:
        """Return the first obstacles to reading all of a producer's results."""
        if (source, since) not in self._obstacles:
            made, survey = view.get(jobs.iterations, (source.job, source.iteration)), self._surveys.get(source)
            failed_reads = made.failed_reads if made else -1
            is_valid = survey and all(results.can_serve(view.get(nodes.nodes, each)) for each in survey.on_nodes)
            if survey is None or not is_valid or survey.failed_reads != failed_reads:
                survey = self._surveys[source] = _Survey(range(source.slots), failed_reads)
            self._obstacles[source, since] = yield from self._advance(view, source, since, survey)
        return self._obstacles[source, since]

    def _advance(self, view: View, source: Source, since: int, survey: _Survey) -> Steps[list[Obstacle]]:
        """Take a survey a bounded way further, and return the first obstacles to reading all of its results."""
        obstacles: dict[int, Obstacle] = {}
        for slot in chain(survey.unreadable, survey.unseen[:_SURVEYED_AT_ONCE]):
            survey.unseen = range(max(slot + 1, survey.unseen.start), survey.unseen.stop)
            if (result := results.find(view, source, slot)) and result.node and results.is_readable(view, result):
                survey.on_nodes[result.node] += 1
            else:
                obstacles[slot] = self._assessors[source].obstacle(slot, result, since)
            if len(obstacles) == TASKS_PER_STEP:
                break
            yield
        survey.unreadable = list(obstacles)
        if survey.unseen and len(obstacles) < TASKS_PER_STEP:  # Storing this new reason wakes the gate again.
            progress = f"{survey.unseen.start:,} of the {source.slots:,} results of job {source.job}"
            return [Obstacle("wait", f"its inputs are being looked up, so far {progress}"), *obstacles.values()]
        return list(obstacles.values())


def _has_room(producer: JobRecord) -> bool:
    return producer.queued < TASKS_PER_STEP and not producer.stops_recomputing

"""A workload that reruns, edits and stops the stages of a pipeline with inputs, and the checker of those inputs."""

from collections.abc import Awaitable

from statemachine.kernel import View
from statemachine.kernel.transaction import TableChange
from statemachine.model.inputs import queries, results
from statemachine.model.inputs.recomputations import recomputations
from statemachine.model.jobs import commands as job_commands, records as jobs, tasks
from statemachine.model.jobs.records import JobRecord, JobState, PartialRerun
from statemachine.model.jobs.spec import Input, JobSpec
from statemachine.model.jobs.tasks import Task, TaskState
from statemachine.replica.member import Member
from statemachine.testing.simulator.cluster import SimulatedCluster
from statemachine.testing.simulator.invariants import Invariants
from statemachine.testing.simulator.node import SimulatedNode
from statemachine.testing.simulator.runner import STAGE_PREFIX, fingerprint_of
from statemachine.testing.simulator.workloads.operator import OperatorWorkload

_HEAD, _MIDDLE, _LAST = _STAGES = tuple(STAGE_PREFIX + name for name in ("head", "middle", "last"))
_INPUTS = {_HEAD: (), _MIDDLE: (Input(_HEAD, is_same_slot=True),), _LAST: (Input(_HEAD), Input(_MIDDLE))}


class PipelineWorkload(OperatorWorkload):
    """Runs three stages, of which the last reads both of the others, and checks on every replica what they read.

    The checker finds out for itself which run of the first stage each result derives from. That stage is not
    deterministic, and the nodes' records of what they read show whether the last stage has mixed two of its results.
    """

    def __init__(self, cluster: SimulatedCluster, invariants: Invariants) -> None:
        super().__init__(cluster, longest_pause=6.0)
        self._invariants = invariants
        self._runs: dict[str, set[int]] = {}
        """For each placed task, the iterations of the first stage that its inputs derive from."""
        self._head_slots: dict[str, int] = {}
        """The slot of each placed task of the first stage."""
        self._nodes: dict[str, SimulatedNode] = {}
        cluster.observers.append(self._observe)

    def start(self) -> None:
        self._start_acting(lambda: self._caller.call(job_commands.apply, tuple(map(self._spec, _STAGES))))

    def _act(self) -> Awaitable[object]:
        name = self._random.choice(_STAGES)
        partial = None if name == _HEAD else self._random.choice([None, PartialRerun(failed=True, missing=True)])
        match self._random.choice(["edit", "stop", "rerun", "rerun", "rerun all", "rerun all"]):
            case "edit":
                return self._caller.call(job_commands.apply, (self._spec(name),))
            case "stop":
                return self._caller.call(job_commands.stop, name)
            case "rerun":
                return self._caller.call(job_commands.rerun, name, partial)
        return self._caller.call(job_commands.rerun_pipeline, name, partial)

    def _spec(self, name: str) -> JobSpec:
        random, inputs = self._random, _INPUTS[name]
        return JobSpec(
            name,
            ("work", str(random.random())),
            slots=2,
            retries=3,
            on_lost="fail" if random.random() < 0.15 else "retry",
            lost_after=random.choice([0.0, 6.0]),
            keep_runs=random.choice([0, 10]),
            outputs=("result",),
            after=tuple(each.job for each in inputs),
            inputs=inputs,
        )

    def _observe(self, node: SimulatedNode, member: Member) -> None:
        self._nodes[node.name] = node

        def on_change(change: TableChange | None) -> None:
            if node.member is not member or change is None or change.new is None:
                return
            view, new = member.store.view, change.new
            if change.table is jobs.jobs:
                violation = new.name in _STAGES and check_counts(view, view.get(jobs.jobs, new.name))
                violation = violation or (new.name == _LAST and self._check_report(view))
            else:
                is_placed = new.job in _STAGES and new.state is TaskState.ASSIGNED and new.id not in self._runs
                violation = is_placed and self._check_placed(view, new)
            if violation:
                self._invariants.fail(violation)

        member.store.feed.subscribe(on_change, jobs.jobs, tasks.tasks)

    def _check_report(self, view: View) -> str | None:
        """Describe how the last stage has succeeded on two versions of one result, if it has."""
        if (job := view.get(jobs.jobs, _LAST)) is None or job.state is not JobState.SUCCEEDED:
            return None
        self._cluster.counts["report after a restart"] += bool(job.restarts)
        pending, files = [task.id for _, task in view.find(tasks.by_ordinal, _LAST, job.iteration)], dict[int, str]()
        for task_id in pending:
            pending += sorted(each for node in self._nodes.values() for each in node.inputs_read.get(task_id, ()))
            slot, made = self._head_slots.get(task_id), fingerprint_of(task_id, has_inputs=False)
            if slot is not None and files.setdefault(slot, made) != made:
                return f"iteration {job.iteration} of job {_LAST} mixes two versions of slot {slot} of job {_HEAD}"
        return None

    def _check_placed(self, view: View, task: Task) -> str | None:
        """Note which runs a task that has just been placed reads, and describe the rule that it breaks, if any."""
        runs = self._runs[task.id] = {task.iteration} if task.job == _HEAD else set()
        if task.job == _HEAD:
            self._head_slots[task.id] = task.slot
        if view.get(recomputations, task.id):
            self._cluster.counts["result recomputed"] += 1
            if jobs.spec_of(view, task.job, task.iteration).on_lost == "fail":
                return f"a slot of job {task.job} was run again, although its on_lost is fail"
        for entry in range(len(_INPUTS[task.job])):
            if (found := queries.input_of(view, task, entry)) is None:
                return f"a task of job {task.job} was placed without its inputs"
            for slot in results.slots_of(found[1], found[0], task.slot):
                if (result := results.find(view, found[1], slot)) is None:
                    return f"a result of job {found[1].job} was deleted while job {task.job} needed it"
                runs |= self._runs.get(result.id, set())
            self._cluster.counts["input located"] += 1
        siblings = (self._runs.get(each.id, ()) for _, each in view.find(tasks.by_slot, task.job, task.iteration))
        if len(mixed := runs.union(*siblings)) > 1:
            return f"iteration {task.iteration} of job {task.job} mixes the runs {sorted(mixed)}"
        return None


def check_counts(view: View, job: JobRecord | None) -> str | None:
    """Describe how a job's counts of held tasks and of recomputations disagree with its tasks, if they do."""
    if job is None:
        return None
    live = [task for _, task in view.find(tasks.by_slot, job.name, job.iteration) if not task.state.is_final]
    recomputing = sum(view.get(recomputations, task.id) is not None for task in live)
    if (job.live, job.delayed, job.recomputing) != (len(live), sum(task.is_delayed for task in live), recomputing):
        return f"the counts of job {job.name} are wrong: {job}, with {live}"
    if recomputing and job.state is not JobState.SUCCEEDED:
        return f"job {job.name} recomputes a result, although it has not succeeded"
    return None

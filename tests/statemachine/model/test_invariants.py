"""Any commands in any order, as deposed leaders and slow runners would send them, break no rule."""

from collections import Counter
from contextlib import nullcontext

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from statemachine import Denied
from statemachine.kernel.snapshots import Dump
from statemachine.model import attendance, cluster, jobs, nodes, reconciler, roles, slots, submissions
from statemachine.model.jobs import JobState
from statemachine.model.nodes import NodeState
from statemachine.model.placement import place
from statemachine.model.resources import Resources
from statemachine.model.tasks import Report, TaskState, tasks
from tests.statemachine.model.world import World

NODES = st.sampled_from("abc")
JOBS = st.sampled_from("xy")
PICKS = st.integers(0, 20)
SPECS = st.fixed_dictionaries(
    {
        "slots": st.sampled_from([3, 0, 1, 8]),
        "concurrency": st.sampled_from([None, 1, 8]),
        "retries": st.integers(0, 1),
        "on_lost": st.sampled_from(["retry", "fail"]),
        "needs": st.sampled_from([Resources(500), Resources(1500), Resources(100, 2**29)]),
    }
)
PROGRESS = {TaskState.PENDING: 0, TaskState.ASSIGNED: 1, TaskState.RUNNING: 2}


class AnyOrder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world, self.seen = World(), {}
        self.world.join("b")
        self.world.join("c")
        self.real_step, slots.STEP = slots.STEP, 2  # So that small jobs take several steps too.

    def teardown(self):
        slots.STEP = self.real_step
        assert self.world.load(Dump(self.world.state)).digest == self.world.state.digest

    def jobs(self):
        return list(self.world.view.values(jobs.jobs))

    def nodes(self):
        return list(self.world.view.values(nodes.nodes))

    @initialize(spec=SPECS)
    def begin(self, spec):
        self.world.start("x", **spec)

    @rule(name=JOBS, spec=SPECS)
    def submit(self, name, spec):
        if all(job.is_over for job in self.jobs() if job.name == name):
            self.world.submit(name, **spec)

    @rule(pick=PICKS)
    def stop(self, pick):
        self.world.call(submissions.stop, self.jobs()[pick % len(self.jobs())].name)

    @rule()
    def place_as_planned(self):
        plan = self.world.plan()
        assert self.world.call(place, plan) == len(plan)

    @precondition(lambda self: self.seen)
    @rule(pick=PICKS, node=NODES, state=st.sampled_from(TaskState))
    def act_on_any_task_ever_seen(self, pick, node, state):
        task = list(self.seen.values())[-1 - pick % len(self.seen)]
        stored = self.world.view.get(tasks, task.id)
        with pytest.raises(Denied) if stored and stored.node not in (None, node) else nullcontext():
            self.world.call(reconciler.report, node, (Report(task.id, state),) * 2)
        self.world.place(task, node)

    @precondition(lambda self: self.world.running())
    @rule(states=st.lists(st.sampled_from(TaskState), min_size=1, max_size=4))
    def report(self, states):
        for task, state in zip(self.world.running(), states, strict=False):
            self.world.report(task, state)

    @rule(node=NODES, event=st.sampled_from(["silence", "register", "stop", "leave"]))
    def change_a_node(self, node, event):
        if event == "silence":
            self.world.silence(node)
        elif event == "register" and self.world.node(node):
            self.world.register(node)
        elif event == "stop" and self.world.node(node):
            self.world.call(attendance.stop, node)
        elif self.world.node("a"):
            self.world.call(roles.leave, "a")

    @rule()
    def evict(self):
        for node in self.nodes():
            self.world.call(reconciler.evict, node.id)
            self.world.call(roles.forget, node.id)

    @rule()
    def every_job_ends_once_the_faults_stop(self):
        self.world.register("b")
        self.world.wait_out_back_offs()
        while self.world.running():
            self.world.end_running()
        assert all(job.is_over for job in self.jobs())

    @invariant()
    def a_task_only_moves_forward_and_keeps_its_node(self):
        for task in self.world.tasks():
            before, self.seen[task.id] = self.seen.get(task.id, task), task
            assert PROGRESS.get(task.state, 3) >= PROGRESS.get(before.state, 3)
            assert before.node in (None, task.node)
            assert task == before or not before.state.is_final

    @invariant()
    def a_slot_has_one_task_that_is_live_or_counted(self):
        standing = [task for task in self.world.tasks() if task.ordinal is not None or not task.state.is_final]
        for job in self.jobs():
            own = [task for task in standing if (task.job, task.iteration) == (job.name, job.iteration)]
            assert [task.slot for task in own] == list(range(job.begun))
            assert sorted(task.ordinal for task in own if task.state.is_final) == list(range(job.ended))

    @invariant()
    def a_jobs_counts_match_its_tasks(self):
        for job in self.jobs():
            own = [task for task in self.world.tasks() if task.job == job.name]
            states = Counter(task.state for task in own if task.iteration == job.iteration or not task.state.is_final)
            assert job.queued == states[TaskState.PENDING]
            assert job.running == states[TaskState.ASSIGNED] + states[TaskState.RUNNING]
            assert job.completed == states[TaskState.SUCCEEDED]
            assert job.running <= (jobs.spec_of(self.world.view, job.name, job.iteration).concurrency or 6)
            assert job.state is JobState.STOPPED or job.state.is_final == (job.ended == job.slots)

    @invariant()
    def a_node_uses_what_its_live_tasks_need_and_no_more_than_it_has(self):
        running = self.world.running()
        assert len(running) == sum(node.tasks for node in self.nodes())
        for node in self.nodes():
            needs = [jobs.spec_of(self.world.view, t.job, t.iteration).needs for t in running if t.node == node.id]
            assert (node.used, node.tasks) == (sum(needs, Resources()), len(needs))
            assert node.used.fits_in(node.capacity)

    @invariant()
    def the_clusters_cores_are_those_of_its_ready_nodes(self):
        ready = [node for node in self.nodes() if node.state is NodeState.READY and not node.leaving]
        assert cluster.get(self.world.view).ready_millicores == sum(node.capacity.millicores for node in ready)

    @invariant()
    def has_work_foretells_whether_reconciling_changes_anything(self):
        for job in self.jobs():
            before, foretold = self.world.state.digest, reconciler.has_work(self.world.view, job)
            trial = self.world.transaction()
            reconciler.reconcile(trial, (job.name,))
            assert (self.world.state.digest != before) == foretold
            trial.roll_back()


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=60, stateful_step_count=40)

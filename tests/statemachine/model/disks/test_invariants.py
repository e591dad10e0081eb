"""Disks under operators, runners and time in any order."""

import contextlib
from collections import Counter

from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from statemachine.kernel.errors import CommandFailed, Rejected
from statemachine.model.cluster import drains, heartbeats, nodes
from statemachine.model.disks import leases, migration, provisioning, records as disks
from statemachine.model.disks.leases import LeaseState
from statemachine.model.disks.records import VolumeState
from statemachine.model.jobs import commands as job_commands, records as jobs
from statemachine.model.resources import Resources
from tests.statemachine.model.disk_world import DIR, HOLD, SHARED, TERM, DiskWorld, batch, database

SHAPES = {"data": DIR, "logs": DIR, "nfs": SHARED}
NODES, DISKS, PICK = st.sampled_from("abc"), st.sampled_from(list(SHAPES)), st.integers(0, 7)
WANTS = {
    "on": st.lists(DISKS, max_size=2, unique=True),
    "needs": st.sampled_from([Resources(100), Resources(2000)]),
    "constraints": st.sampled_from([(), (), (("node", "b"),)]),
}
SPECS = st.builds(batch, st.sampled_from("xy"), slots=st.integers(1, 2), **WANTS) | st.builds(database, **WANTS)
ORDERS = st.one_of(
    st.tuples(
        st.sampled_from([job_commands.stop, job_commands.remove, job_commands.rollback]),
        st.sampled_from(["x", "y", "db"]),
    ),
    st.tuples(st.just(job_commands.rerun), st.sampled_from(["x", "y", "db"]), st.none()),
    st.tuples(st.just(migration.begin), DISKS, NODES),
    st.tuples(st.just(migration.cancel), DISKS, st.just("it was cancelled")),
    st.tuples(st.just(provisioning.remove), DISKS),
)


class Watched(DiskWorld):
    """Judges each command by what it wrote."""

    def __init__(self):
        self.token = 0
        super().__init__()

    def call(self, command, /, *args):
        try:
            result = super().call(command, *args)
        except CommandFailed as failure:
            raise AssertionError(failure) from failure
        for change in self.changes:
            if change.table is leases.leases and change.new:
                self._check_lease(change.old, change.new)
            elif change.table is disks.volumes and change.old and change.old.state is VolumeState.READY:
                self._check_whole_volume(command, change.old, change.new)
        return result

    def _check_lease(self, old, new):
        assert new.token == old.token if old else new.token > self.token
        self.token = max(self.token, new.token)

    def _check_whole_volume(self, command, old, new):
        if new is None:
            assert self.node(old.node) is None
        elif new.state is not VolumeState.READY and command is not provisioning.remove:
            assert self.volume(old.disk).state is VolumeState.READY and self.lease(old.disk) is None


class AnyOrder(RuleBasedStateMachine):
    @initialize(specs=st.lists(SPECS, min_size=2, max_size=3))
    def begin(self, specs):
        self.world = Watched()
        for name, disk_spec in SHAPES.items():
            self.world.make(name, disk_spec)
        for spec in specs:
            self.world.ask_for(spec)

    def attempt(self, act, *args):
        with contextlib.suppress(Rejected):
            act(*args)
        self.world.settle()

    @rule(spec=SPECS)
    def apply(self, spec):
        self.attempt(self.world.call, job_commands.apply, (spec,))

    @rule(order=ORDERS)
    def operate(self, order):
        self.attempt(self.world.call, *order)

    @rule(name=DISKS, node=NODES)
    def create(self, name, node):
        self.attempt(self.world.call, provisioning.create, name, SHAPES[name], None, node)

    @rule(pick=PICK, state=st.sampled_from(["succeeded", "failed", "stopped"]))
    def end(self, pick, state):
        if tasks := self.world.running():
            self.world.end(tasks[pick % len(tasks)], state)

    @rule(name=DISKS, command=st.sampled_from([provisioning.report_mount, leases.report_unmount]))
    def have_error_with_a_lease(self, name, command):
        if lease := self.world.lease(name):
            self.attempt(self.world.call, command, lease.node, name, lease.token, "trouble")

    @rule(pick=PICK, is_done=st.booleans())
    def report_on_a_volume(self, pick, is_done):
        if volumes := self.world.volumes():
            self.world.tell(volumes[pick % len(volumes)], is_done=is_done, error=None if is_done else "trouble")

    @rule()
    def get_on(self):
        for task in self.world.stopping():
            self.world.end(task)
        self.world.tidy()

    @rule(seconds=st.sampled_from([1, TERM, HOLD]))
    def elapse(self, seconds):
        self.world.let_terms_run(seconds)
        self.world.wait(0, renewing=[node for node in "abc" if self.world.is_up(node)])
        self.world.elapse(0)

    @rule(
        node=NODES, what=st.sampled_from(["drain", "empty", "uncordon", "stop", "die", "return", "remove", "recover"])
    )
    def change_node(self, node, what):
        world = self.world
        acts = {
            "drain": world.drain,
            "empty": world.empty,
            "uncordon": lambda node: world.call(nodes.cordon, node, False),
            "stop": lambda node: world.call(heartbeats.stop, node),
            "die": world.go_down,
            "return": world.come_back,
            "remove": lambda node: world.remove_node(node, force=True),
            "recover": world.recover,
        }
        if world.node(node):
            self.attempt(acts[what], node)

    @invariant()
    def a_live_task_holds_exactly_its_disks_and_no_other_lease_is_held(self):
        view = self.world.view
        needed = Counter(
            (name, task.id, task.node)
            for task in self.world.running()
            for name in jobs.spec_of(view, task.job, task.iteration).disk_names
        )
        held = (lease for lease in view.values(leases.leases) if lease.state is LeaseState.HELD)
        assert needed == Counter((lease.disk, lease.task, lease.node) for lease in held)

    @invariant()
    def a_local_lease_is_on_the_whole_copy_and_only_a_shared_one_has_a_term(self):
        world, with_terms = self.world, set()
        for lease in world.view.values(leases.leases):
            if lease.spec.kind == "shared":
                with_terms.add(lease.task)
            else:
                volume, incoming = world.volume(lease.disk), world.incoming(lease.disk)
                assert (volume.id, volume.node, volume.state) == (lease.volume, lease.node, VolumeState.READY)
                assert incoming is None or incoming.state is VolumeState.AWAITED
        assert with_terms == {task for task, _ in world.view.items(leases.deadlines)}

    @invariant()
    def every_waiter_has_a_job_and_everything_can_be_explained(self):
        world = self.world
        assert {waiter.job for waiter in world.view.values(disks.waiters)} <= world.states().keys()
        for name in world.states():
            world.why(name)
        for name, _ in world.view.items(disks.disks):
            world.disk(name)
        for node, _ in world.view.items(nodes.nodes):
            drains.progress(world.view, node)

    @invariant()
    def hooks_that_start_afresh_find_nothing_that_the_resting_ones_missed(self):
        world, digest = self.world, self.world.state.digest
        resting, world._hooks = world._hooks, {}
        world.settle()
        world._hooks = resting
        assert world.state.digest == digest


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=25, stateful_step_count=25)

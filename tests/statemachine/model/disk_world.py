"""A world in which the test also plays what each node does about its disks."""

from statemachine.kernel.transaction import SECOND
from statemachine.model.cluster import drains, heartbeats, restore, roles
from statemachine.model.cluster.nodes import Node, NodeState
from statemachine.model.disks import leases, migration, provisioning, records as disks, views as disk_views
from statemachine.model.disks.leases import LeaseState
from statemachine.model.disks.provisioning import VolumeReport
from statemachine.model.disks.records import DiskSpec, VolumeState
from statemachine.model.jobs.spec import Mount
from statemachine.model.jobs.tasks import TaskState
from statemachine.model.kv import expiry, sessions
from statemachine.model.resources import Resources
from tests.statemachine.model.service_world import ServiceWorld, service
from tests.statemachine.model.world import NODE_TTL, join_request, spec

DIR, BLOCK, SHARED = DiskSpec("dir"), DiskSpec("block", 2**24), DiskSpec("shared", path="/mnt/nfs")
TERM, HOLD = 2 * NODE_TTL, 300


def batch(name="job", on=("data",), **fields):
    """A batch job whose tasks are given up as soon as their node is down, unless it is given a `lost_after`."""
    return spec(name, disks=tuple(map(Mount, on)), **{"lost_after": 0.0} | fields)


def database(version="1", on=("data",), name="db", **fields):
    return service(version, 1, name=name, update={"order": "stop-first"}, disks=tuple(map(Mount, on)), **fields)


class DiskWorld(ServiceWorld):
    HOOKS = (*ServiceWorld.HOOKS, migration.supervise_moves)

    def create(self, name="data", disk_spec=DIR, node="a"):
        """Create a disk whose node has not made its volume yet."""
        return self.do(provisioning.create, name, disk_spec, None if disk_spec.kind == "shared" else node, node)

    def make(self, name="data", disk_spec=DIR, node="a"):
        self.create(name, disk_spec, node)
        self.tell(self.volume(name), is_done=True)

    def tell(self, volume, **seen):
        self.do(provisioning.report, volume.node, VolumeReport(volume.id, volume.state, **seen))

    def unmount(self, name="data", error=None):
        lease = self.lease(name)
        self.do(leases.report_unmount, lease.node, name, lease.token, error)

    def fail_to_mount(self, name="data"):
        lease, task = self.lease(name), self.task_of(name)
        self.do(provisioning.report_mount, lease.node, name, lease.token, f"{lease.node} cannot mount it")
        self.end(task, TaskState.FAILED)
        self.unmount(name)

    def finish(self, name="data", state=TaskState.SUCCEEDED):
        """End the task that holds the disk, and have its node release all of the task's leases."""
        self.end(task := self.task_of(name), state, pid=1)
        for lease in leases.of_task(self.view, task.id):
            self.unmount(lease.disk)

    def tidy(self):
        """Have each node that is up do all the work that its volumes and leases call for."""
        while True:
            if volume := next(filter(self._asks_for_work, self.volumes()), None):
                self.tell(volume, is_done=True)
            elif lease := next(filter(self._can_be_released, self.view.values(leases.leases)), None):
                self.unmount(lease.disk)
            else:
                return

    def move(self, node_id, name="data"):
        return self.do(migration.begin, name, node_id)

    def empty(self, node_id):
        self.do(drains.begin, node_id, 600 * SECOND, False, True)

    def drain_progress(self, node_id="a"):
        return drains.progress(self.view, node_id)

    def let_terms_run(self, seconds):
        self.pass_time(seconds)
        self.do(expiry.expire_leases, tuple(task for task, _ in self.view.items(leases.deadlines)))

    def go_down(self, node_id):
        """Let a node's session expire, in less time than a lease's TTL."""
        others = [session for session, _ in self.view.items(sessions.sessions) if session != node_id]
        self.wait(NODE_TTL, renewing=others)
        self.elapse(0)

    def come_back(self, node_id, **options):
        self.register(node_id, **options)
        self.settle()

    def run_as_root(self, node_id):
        description = heartbeats.NodeDescription(
            join_request(node_id).address, "1.0", Resources(2000, 2**30), user="root"
        )
        self.do(heartbeats.register, node_id, "a", description, None)

    def remove_node(self, node_id, force=False):
        self.do(roles.begin_removal, node_id, force)
        self.do(roles.finish_removal, node_id)

    def recover(self, survivor="a"):
        restore.continue_history(self.transaction(), Node(survivor, survivor, f"{survivor}-key"), HOLD * SECOND)
        self.elect()
        self.come_back(survivor)

    def disk(self, name="data"):
        return disk_views.inspect_disk(self.view, name)

    def lease(self, name="data"):
        return self.view.get(leases.leases, name)

    def holder(self, name="data"):
        return (lease := self.lease(name)) and lease.job

    def task_of(self, name="data"):
        return next(task for task in self.tasks() if task.id == self.lease(name).task)

    def volume(self, name="data"):
        return disks.volume_of(self.view, disks.resolve(self.view, name))

    def incoming(self, name="data"):
        return disks.incoming_of(self.view, disks.resolve(self.view, name))

    def volumes(self):
        return list(self.view.values(disks.volumes))

    def copies(self):
        return sorted((volume.node, volume.state) for volume in self.volumes())

    def is_up(self, node_id):
        return (node := self.node(node_id)) is not None and node.state is NodeState.READY

    def _asks_for_work(self, volume):
        return self.is_up(volume.node) and volume.state not in (VolumeState.READY, VolumeState.AWAITED)

    def _can_be_released(self, lease):
        return self.is_up(lease.node) and lease.state is LeaseState.RELEASING

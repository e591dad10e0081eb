"""Whose turn it is for a disk, and what a job that needs disks is waiting for."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from statemachine.kernel.steps import Steps
from statemachine.kernel.views import View
from statemachine.model.cluster import nodes, record as cluster
from statemachine.model.disks import leases, records as disks
from statemachine.model.disks.leases import LeaseState
from statemachine.model.disks.records import Disk, VolumeState
from statemachine.model.jobs import records as jobs
from statemachine.model.jobs.records import JobRecord
from statemachine.model.reasons import Reason
from statemachine.model.scheduling.eligibility import is_eligible


def obstacle(view: View, job: JobRecord) -> Reason | None:
    """Why a task of this job may not be granted all of its disks now."""
    if reason := _impediment(view, job):
        return reason
    for name in job.disks:
        if reason := _occupation(view, disks.resolve(view, name)):
            return reason
    for name in job.disks:
        if ahead := next(filter(lambda other: _could_run(view, other), _ahead_of(view, name, job.name)), None):
            return Reason("disk_queued", f"job {ahead.name} is ahead of it in line for disk {name}")
    if cluster.is_on_hold(view):
        return Reason("leases_on_hold", "no lease is granted yet, after a restore or a recovery")
    return None


def home_of(view: View, names: Iterable[str]) -> str | None:
    """The node on which a task with these disks must run, if there is one."""
    return next(iter(_homes(view, names).values()), None)


def first_in_queues(view: View) -> Steps[list[str]]:
    """For each disk that has waiters, the only job that could be granted it."""
    found: list[str] = []
    start: tuple[str, ...] = ()
    while first := next(view.find(disks.waiters_in_order, start=start), None):
        disk = first[1].disk
        for job in _ahead_of(view, disk, None):
            yield
            if _could_run(view, job):
                found.append(job.name)
                break
        start = (disk + "\0",)
    return found


def _ahead_of(view: View, disk: str, job: str | None) -> Iterator[JobRecord]:
    line = (waiter.job for _, waiter in view.find(disks.waiters_in_order, disk))
    return (jobs.resolve(view, name) for name in takewhile(lambda name: name != job, line))


def _could_run(view: View, job: JobRecord) -> bool:
    """One that waits for an operator, or for a service to end, keeps its place and holds up nobody behind it."""
    held = filter(None, (view.get(leases.leases, name) for name in job.disks))
    if _impediment(view, job) or any(_is_for_good(view, lease) for lease in held):
        return False
    home, spec = view.get(nodes.nodes, home_of(view, job.disks) or ""), jobs.current_spec(view, job)
    return any(is_eligible(node, spec) for node in ([home] if home else view.values(nodes.nodes)))


def _is_for_good(view: View, lease: leases.Lease) -> bool:
    holder = view.get(jobs.jobs, lease.job)
    return bool(lease.error or (holder and holder.rollout and lease.state is LeaseState.HELD))


def _impediment(view: View, job: JobRecord) -> Reason | None:
    """What would keep it waiting even if its disks were free."""
    for name in job.disks:
        if (disk := view.get(disks.disks, name)) is None:
            return Reason("disk_missing", f"there is no disk called {name}")
        if disks.is_lost(view, disk):
            return Reason("disk_lost", f"disk {name} was lost with its node")
        if (volume := disks.volume_of(view, disk)) is None:
            continue
        node = nodes.require(view, volume.node)
        if node.state is not nodes.NodeState.READY:
            return Reason("disk_node_not_ready", f"disk {name} is on {node.name}, which is {node.state}")
        if volume.state is not VolumeState.READY:
            cause = f": {volume.error}" if volume.error else ""
            return Reason("disk_not_created", f"disk {name} has not been made yet{cause}")
    if len(set((homes := _homes(view, job.disks)).values())) > 1:
        places = ", ".join(f"{name} on {nodes.name_of(view, node_id)}" for name, node_id in homes.items())
        return Reason("disks_apart", f"its disks are apart: {places}. Bring them together with `raftctl disk move`")
    return None


def _occupation(view: View, disk: Disk) -> Reason | None:
    if lease := view.get(leases.leases, disk.name):
        node = nodes.name_of(view, lease.node)
        if lease.state is LeaseState.HELD:
            return Reason("disk_leased", f"disk {disk.name} is leased to {leases.describe_holder(view, lease)}")
        if lease.error:
            return Reason("disk_unmount_failed", f"disk {disk.name} is still leased on {node}: {lease.error}")
        lapse = ", or its lease to lapse" * (disk.spec.kind == "shared")
        return Reason("disk_releasing", f"disk {disk.name} is waiting for {node} to release it{lapse}")
    if incoming := disks.incoming_of(view, disk):
        return Reason("disk_moving", f"disk {disk.name} is being moved to {nodes.name_of(view, incoming.node)}")
    return None


def _homes(view: View, names: Iterable[str]) -> dict[str, str]:
    found = filter(None, (view.get(disks.disks, name) for name in names))
    local = (disks.volume_of(view, disk) for disk in found if disk.spec.kind != "shared")
    return {volume.disk: volume.node for volume in local if volume}

"""The rules for which job gets a disk next, and for explaining why a job with disks must wait.

Jobs get a disk in the order in which they began to wait. A job that cannot run for some other reason keeps its place,
but does not block the jobs behind it. The queue's rows are in `records.py`.
"""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from statemachine.kernel import Steps, View
from statemachine.model.cluster import nodes, record as cluster
from statemachine.model.disks import leases, records as disks
from statemachine.model.disks.leases import LeaseState
from statemachine.model.disks.records import Disk, VolumeState
from statemachine.model.jobs import records as jobs
from statemachine.model.jobs.records import JobRecord
from statemachine.model.reasons import Reason
from statemachine.model.scheduling import confinement
from statemachine.model.scheduling.eligibility import is_eligible


def obstacle(view: View, job: JobRecord) -> Reason | None:
    """Return why a task of this job cannot be granted all of its disks now, or None if it can."""
    if reason := _lasting_obstacle(view, job):
        return reason
    for name in job.disks:
        if reason := _why_busy(view, disks.resolve(view, name)):
            return reason
    for name in job.disks:
        if ahead := next(filter(lambda other: _could_run(view, other), _ahead_of(view, name, job.name)), None):
            return Reason("disk_queued", f"job {ahead.name} is ahead of it in line for disk {name}")
    if cluster.is_on_hold(view):
        return Reason("leases_on_hold", "no lease is granted yet, after a restore or a recovery")
    return None


def home_of(view: View, names: Iterable[str]) -> str | None:
    """Return the ID of the node on which a task with these disks must run, or None if none of them is local."""
    return next(iter(_homes(view, names).values()), None)


def first_in_queues(view: View) -> Steps[list[str]]:
    """Return, for each disk that jobs wait for, the name of the first of those jobs that could run."""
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
    """Yield the jobs that are ahead of `job` in a disk's queue, or the whole queue if `job` is None."""
    line = (waiter.job for _, waiter in view.find(disks.waiters_in_order, disk))
    return (jobs.resolve(view, name) for name in takewhile(lambda name: name != job, line))


def _could_run(view: View, job: JobRecord) -> bool:
    """Return whether a waiting job could run when its turn comes, and so blocks the jobs behind it.

    A job that needs an operator's action, or the end of a service, could not.
    """
    held = filter(None, (view.get(leases.leases, name) for name in job.disks))
    if _lasting_obstacle(view, job) or any(_is_held_indefinitely(view, lease) for lease in held):
        return False
    home, spec = view.get(nodes.nodes, home_of(view, job.disks) or ""), confinement.spec_to_place(view, job)
    return any(is_eligible(node, spec) for node in ([home] if home else view.values(nodes.nodes)))


def _is_held_indefinitely(view: View, lease: leases.Lease) -> bool:
    """Return whether a lease has no end in sight, because its unmount failed or a service holds it."""
    holder = view.get(jobs.jobs, lease.job)
    return bool(lease.error or (holder and holder.rollout and lease.state is LeaseState.HELD))


def _lasting_obstacle(view: View, job: JobRecord) -> Reason | None:
    """Return what would keep the job waiting even if its disks were free."""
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


def _why_busy(view: View, disk: Disk) -> Reason | None:
    """Return why a disk is not free, which is a lease or a move, or None if it is free."""
    if lease := view.get(leases.leases, disk.name):
        node = nodes.name_of(view, lease.node)
        if lease.state is LeaseState.HELD:
            return Reason("disk_leased", f"disk {disk.name} is leased to {leases.describe_holder(view, lease)}")
        if lease.error:
            return Reason("disk_unmount_failed", f"disk {disk.name} is still leased on {node}: {lease.error}")
        or_expiry = ", or its lease to lapse" * (disk.spec.kind == "shared")
        return Reason("disk_releasing", f"disk {disk.name} is waiting for {node} to release it{or_expiry}")
    if incoming := disks.incoming_of(view, disk):
        return Reason("disk_moving", f"disk {disk.name} is being moved to {nodes.name_of(view, incoming.node)}")
    return None


def _homes(view: View, names: Iterable[str]) -> dict[str, str]:
    """Return the ID of the node that holds each of these disks that is local, keyed by the disk's name."""
    found = filter(None, (view.get(disks.disks, name) for name in names))
    local = (disks.volume_of(view, disk) for disk in found if disk.spec.kind != "shared")
    return {volume.disk: volume.node for volume in local if volume}

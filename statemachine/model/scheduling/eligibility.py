"""Which nodes may take a job's tasks. The gate, the scheduler and `job why` all ask here."""

import enum

from statemachine.model.cluster.disk_space import DiskSpace, FreeSpace
from statemachine.model.cluster.nodes import Node, NodeState
from statemachine.model.jobs.spec import JobSpec


class Refusal(enum.StrEnum):
    NOT_READY = "not ready"
    CORDONED = "cordoned"
    NO_ADDRESS = "without an address"
    NO_MATCH = "ruled out by constraints"
    NOT_ROOT = "unable to change user"
    NO_DRIVER = "without the driver"
    DRIVER_FAILING = "unable to use its driver"
    DRIVER_STARTING = "starting its driver"
    TOO_SMALL = "too small"
    NO_ROOM = "full"
    DISK_FULL = "out of disk space"
    NO_DISK_SPACE = "short of disk space"


def demands(spec: JobSpec) -> object:
    """All that decides whether a node may take a task of this job. Jobs with equal demands suit the same nodes."""
    return spec.needs, spec.constraints, spec.user, spec.driver


def mismatch(node: Node, spec: JobSpec) -> Refusal | None:
    """Why `node`, as it is set up, could never take a task of this job."""
    if spec.constraints:
        labels = (dict(node.own_labels) | dict(node.relabelled)).items()  # Quicker than `node.labels`, which sorts.
        if not all(wanted in labels or wanted == ("node", node.name) for wanted in spec.constraints):
            return Refusal.NO_MATCH
    if spec.driver != "process" and node.driver_status(spec.driver).state == "lacking":
        return Refusal.NO_DRIVER
    if spec.user is not None and node.user not in ("root", spec.user):
        return Refusal.NOT_ROOT
    if not spec.needs.fits_in(node.capacity):
        return Refusal.TOO_SMALL
    return None


def refusal(node: Node, spec: JobSpec, space: DiskSpace | None) -> Refusal | None:
    """Why `node` may not take a task of this job, or None if it may. `space` is its last report, if it has made one."""
    if (objection := _refusal_apart_from_disk_space(node, spec)) not in (None, Refusal.NO_ROOM):
        return objection
    free = space.for_job(node, spec) if space else FreeSpace()
    if free.shortage:
        return Refusal.DISK_FULL
    if spec.needs.disk_space and node.used.disk_space + spec.needs.disk_space > free.available:
        return objection or Refusal.NO_DISK_SPACE
    return objection


def _refusal_apart_from_disk_space(node: Node, spec: JobSpec) -> Refusal | None:
    if node.state is not NodeState.READY or node.leaving:
        return Refusal.NOT_READY
    if node.cordoned:
        return Refusal.CORDONED
    if node.address is None:
        return Refusal.NO_ADDRESS
    if objection := mismatch(node, spec):
        return objection
    if spec.driver != "process" and (state := node.driver_status(spec.driver).state) != "ready":
        return Refusal.DRIVER_FAILING if state == "failing" else Refusal.DRIVER_STARTING
    return None if spec.needs.fits_in(node.free) else Refusal.NO_ROOM


def is_eligible(node: Node, spec: JobSpec) -> bool:
    """Whether it lacks nothing, or only room or a moment."""
    return _refusal_apart_from_disk_space(node, spec) in (None, Refusal.NO_ROOM, Refusal.DRIVER_STARTING)

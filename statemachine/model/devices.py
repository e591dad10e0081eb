"""GPUs and counted resources: what a node offers, and which GPUs each task was granted.

The READY gate grants particular GPUs in the command that places a task, and they are free again in the command that
ends it. A node's record lists the GPUs that are held, whether or not the node still offers them. So a node that
restarts with other devices cannot have a held one granted again.

A task that was given up as lost may still be running when its node returns. The node therefore also waits for its own
earlier holder of a device to end (`raftctl/runner/devices/holders.py`).
"""

import re
from collections import Counter
from collections.abc import Iterable

from statemachine.kernel import App, Record, View
from statemachine.kernel.errors import Invalid, NotFound, TooLarge
from statemachine.model.texts import lower_ascii, quoted

app = App("raftctl.devices")

MAX_GPUS = 64
MAX_COUNTED, MAX_COUNT = 16, 10**9
GPU_VARIABLES = "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "DOCKER_RESOURCE_GPU"
"""The variables by which CUDA and the NVIDIA Container Toolkit choose devices."""
_COUNTED_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_./-]{0,62}")
_BUILT_IN = "cpu", "memory", "disk_space", "processes", "gpu", "gpus"
_GPU_ID = re.compile(r"[A-Za-z0-9:/-]{1,96}")

Counts = tuple[tuple[str, int], ...]
"""Amounts of counted resources, sorted by name."""


class Gpu(Record):
    """A whole GPU, or a MIG instance of one."""

    name: str
    """Its index as `nvidia-smi -L` shows it, such as "2", or "2:0" for a MIG instance."""
    uuid: str | None = None

    @property
    def is_mig(self) -> bool:
        return ":" in self.name

    def overlaps(self, other: "Gpu") -> bool:
        """Return whether two GPUs may be the same hardware. Indexes can change, so UUIDs decide where both have one."""
        if self.uuid and other.uuid and self.is_mig == other.is_mig:
            return self.uuid == other.uuid
        return self.name.partition(":")[0] == other.name.partition(":")[0]


class Devices(Record):
    """The GPUs and the counted resources that a node offers."""

    gpus: tuple[Gpu, ...] = ()
    counted: Counts = ()
    has_toolkit: bool = False
    """Whether the node has the NVIDIA Container Toolkit, without which a container cannot be given a GPU."""
    problem: str | None = None
    """Why the node offers fewer GPUs than it should."""


class Grant(Record):
    """The GPUs that one task holds, or held until it ended."""

    gpus: tuple[Gpu, ...]


grants = app.table("grants", Grant)
"""The grants by task ID. They are not in the tasks' records, because runners of release 0.1 read those of services."""


def granted_to(view: View, task_id: str) -> tuple[Gpu, ...]:
    return grant.gpus if (grant := view.get(grants, task_id)) else ()


@app.query(name="grant_of", role="runner")
def grant_of(view: View, task_id: str) -> Grant:
    """Return a placed task's grant, or raise `NotFound`."""
    if (grant := view.get(grants, task_id)) is None:
        raise NotFound(f"task {task_id[:64]} has been granted no GPU")
    return grant


def available(offered: tuple[Gpu, ...], held: tuple[Gpu, ...], wanted: int = 1) -> tuple[Gpu, ...]:
    """Return the GPUs that are not held, and that suit a task which needs `wanted` of them.

    A CUDA program cannot count on using more than one MIG instance, so those suit only a task that needs one GPU.
    """
    taken = frozenset(held)
    free = [gpu for gpu in offered if gpu not in taken and (wanted == 1 or not gpu.is_mig)]
    for withdrawn in taken.difference(offered):
        free = [gpu for gpu in free if not gpu.overlaps(withdrawn)]
    return tuple(free)


def plus(counts: Counts, more: Counts) -> Counts:
    return tuple(sorted((Counter(dict(counts)) + Counter(dict(more))).items())) if more else counts


def minus(counts: Counts, less: Counts) -> Counts:
    """Subtract amounts, and leave out those that reach zero."""
    return tuple(sorted((Counter(dict(counts)) - Counter(dict(less))).items())) if less else counts


def first_lacking(wanted: Counts, room: Counts) -> tuple[str, int] | None:
    """Return the first of the wanted amounts that does not fit in `room`, or None if all do."""
    amounts = dict(room)
    return next(((name, count) for name, count in wanted if count > amounts.get(name, 0)), None)


def check_counts(counts: Counts) -> None:
    """Raise `Invalid` or `TooLarge` unless these are valid amounts of counted resources."""
    if len(counts) > MAX_COUNTED:
        raise TooLarge(f"a node or a job may have {MAX_COUNTED} counted resources")
    for name, count in counts:
        if lower_ascii(name) in _BUILT_IN:
            raise Invalid(f"{name} cannot name a counted resource, because it has an option of its own")
        if not _COUNTED_NAME.fullmatch(name):
            raise Invalid(f"{quoted(name)} cannot name a resource: use a letter and up to 62 letters, digits and _./-")
        if not 0 <= count <= MAX_COUNT:
            raise Invalid(f"the amount of {name} must be from 0 to {MAX_COUNT:,}")
    if not _are_distinct(name for name, _ in counts):
        raise Invalid("a counted resource is named twice")


def check(offered: Devices) -> None:
    """Raise `Invalid` or `TooLarge` unless a node may offer these devices."""
    check_counts(offered.counted)
    if len(offered.gpus) > MAX_GPUS:
        raise TooLarge(f"a node may offer {MAX_GPUS} GPUs")
    ids = [each for gpu in offered.gpus for each in (gpu.name, gpu.uuid) if each is not None]
    if not (all(map(_GPU_ID.fullmatch, ids)) and _are_distinct(ids)):
        raise Invalid("each GPU needs an index or a UUID of its own")


def _are_distinct(names: Iterable[str]) -> bool:
    return all(times == 1 for times in Counter(names).values())

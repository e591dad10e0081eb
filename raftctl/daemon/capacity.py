"""Works out how much CPU and memory a node offers to tasks."""

import os

import psutil

from raftctl.daemon.config import Options
from raftctl.runner.linux.cgroups import Cgroups
from statemachine.model.resources import Resources


def offered(options: Options, cgroups: Cgroups) -> Resources:
    """Return what the options state, or else what the machine has and the node's cgroups allow now.

    A cpuset needs no reading of its own, because the kernel applies it to the process's affinity.
    """
    machine = Resources(1000 * len(os.sched_getaffinity(0)), psutil.virtual_memory().total)
    return Resources(
        cgroups.cap("cpu", machine.millicores) if options.cpu is None else round(options.cpu * 1000),
        cgroups.cap("memory", machine.memory) if options.memory is None else options.memory,
    )

"""Tells a job's submitter which of its limits some nodes would not enforce.

A node that may not use cgroups still takes tasks that have limits. Beside the statuses of its drivers, it reports a
"lacking" status for each limit that it cannot enforce. A node of release 0.1 reports none.
"""

from collections.abc import Iterable
from itertools import islice

from statemachine.kernel import View
from statemachine.model.cluster import nodes
from statemachine.model.cluster.nodes import DriverStatus, Node
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.scheduling.eligibility import mismatch

_NODES_NAMED = 3


def status(limit: str) -> DriverStatus:
    """Return the status that a node reports for a limit that it cannot enforce, given its name in a job file."""
    return DriverStatus(f"{limit} limit", "lacking")


def by_limit(view: View) -> dict[str, list[Node]]:
    """Return the nodes that cannot enforce each of the limits that need a cgroup."""
    everyone, wanted = list(view.values(nodes.nodes)), {limit: status(limit) for limit in ("cpu", "processes")}
    return {limit: [node for node in everyone if each in node.driver_statuses] for limit, each in wanted.items()}


def warnings(spec: JobSpec, lacking: dict[str, list[Node]]) -> list[str]:
    """Return a message for each limit of a job that is not enforced on some node that could take its tasks."""
    found = []
    for limit, amount in (("cpu", spec.limits.millicores), ("processes", spec.limits.processes)):
        if amount and (names := _some_names(node for node in lacking[limit] if not mismatch(node, spec))):
            found.append(f"its limit on {limit} is not enforced on {names}, where the daemon has no cgroup for that")
    return found


def _some_names(found: Iterable[Node]) -> str:
    names = [node.name for node in islice(found, _NODES_NAMED + 1)]
    return ", ".join(sorted(names[:_NODES_NAMED])) + " and other nodes" * (len(names) > _NODES_NAMED)

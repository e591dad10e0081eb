"""Which version of Python each node has. A node reports it beside the statuses of its drivers."""

from statemachine.model.cluster.nodes import DriverStatus, Node
from statemachine.model.jobs.spec import JobSpec

_PREFIX = "python "


def status(version: str) -> DriverStatus:
    """Return the status that a node reports for its Python, given a version such as "3.12"."""
    return DriverStatus(_PREFIX + version, "ready")


def of_node(node: Node) -> str | None:
    """Return the version of a node's Python, or None if the node has not reported it."""
    drivers = (each.driver for each in node.driver_statuses)
    return next((driver.removeprefix(_PREFIX) for driver in drivers if driver.startswith(_PREFIX)), None)


def wanted_by(spec: JobSpec) -> str | None:
    """Return the version that a job's nodes must have, or None if any will do."""
    return spec.python.version if spec.python else None

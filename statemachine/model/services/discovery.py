"""A job's `uses`: the variables that tell its tasks where other services are.

Every node accepts connections on every published port, so a task is given its own node's address. That stays right
while the service's tasks move, and the service need not be running when the task starts.
"""

from collections.abc import Mapping

from statemachine.kernel import App, View
from statemachine.kernel.errors import Invalid, NotFound
from statemachine.model.cluster import upgrades
from statemachine.model.jobs import edits
from statemachine.model.jobs.spec import MAX_LISTED, JobSpec
from statemachine.model.names import in_variable

app = App("raftctl.discovery")


def check(view: View, spec: JobSpec, given: Mapping[str, JobSpec]) -> None:
    """Raise an error unless each service that a spec uses, as stored or as `given` with it, publishes a port."""
    if spec.uses:
        upgrades.require(view, "`uses`")
        _ports({name: given.get(name) or edits.stored_spec(view, name) for name in spec.uses})


@app.query(name="service_ports", role="runner")
def service_ports(view: View, names: tuple[str, ...]) -> dict[str, int]:
    """Return the published ports of these services, by the names of their variables."""
    return _ports({name: edits.stored_spec(view, name) for name in names[:MAX_LISTED]})


def _ports(services: Mapping[str, JobSpec | None]) -> dict[str, int]:
    found: dict[str, int] = {}
    for name, spec in services.items():
        if spec is None:
            raise NotFound(f"`uses` names {name}, and there is no such service")
        if spec.service is None or not spec.service.published:
            raise Invalid(f"`uses` names {name}, which is not a service with a `publish` port")
        for number, port in spec.service.published:
            variable = f"RAFTCTL_SERVICE_{in_variable(name)}_{in_variable(port)}"
            if found.setdefault(variable, number) != number:
                raise Invalid(f"two of the ports that `uses` names would be in {variable}")
    return found

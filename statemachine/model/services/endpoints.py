"""Published ports: which service each port leads to, and the addresses of that service's healthy tasks."""

from collections.abc import Iterator, Sequence

import msgspec

from statemachine.kernel import App, Record, Steps, Transaction, View
from statemachine.kernel.errors import Conflict
from statemachine.kernel.public import public
from statemachine.kernel.steps import collect
from statemachine.kernel.tables import watchable
from statemachine.model.cluster import nodes
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.jobs.spec import JobSpec

app = App("raftctl.publications")

MAX_PUBLISHED = 512
ALL = "all"


class Publication(Record):
    """A port `number` that every node accepts connections on, and forwards to the named `port` of a service."""

    number: int
    job: str
    port: str


@public
class ServiceAddress(msgspec.Struct, frozen=True):
    """The address of one port of one healthy task of a service."""

    task: str
    node: str
    port: str
    address: str
    container_address: str | None = None
    """For a container, its own address, which containers and the nodes that run them can reach."""


publications = watchable(app.table("publications", Publication), "runner")
"""The published ports, keyed by the port number as a string."""
by_job = watchable(publications.index("job", lambda publication: publication.job), "runner")
everything = watchable(publications.index("all", lambda _: ALL), "runner")
"""An index that holds every published port under one value, so that a node can watch them all."""


def check(view: View, new: Sequence[JobSpec]) -> None:
    """Raise `Conflict` if, with these specs applied, a port would be published twice or too many would be published."""
    wanted = [(number, spec.name) for spec in new if spec.service for number, _ in spec.service.published]
    if not wanted:
        return
    replaced = {spec.name for spec in new}
    owners = {each.number: each.job for each in view.values(publications) if each.job not in replaced}
    for number, name in wanted:
        if owners.setdefault(number, name) != name:
            raise Conflict(f"job {name} cannot publish port {number}: job {owners[number]} does", code="port_taken")
    if len(owners) > MAX_PUBLISHED:
        raise Conflict(f"the cluster has reached its limit of {MAX_PUBLISHED} published ports")


def withdraw(tx: Transaction, name: str) -> None:
    """Unpublish all the ports of the named service."""
    for key, _ in list(tx.find(by_job, name)):
        tx.delete(publications, key)


def free_ports_for(tx: Transaction, spec: JobSpec) -> None:
    """Unpublish the ports that this spec publishes, whichever services have them now."""
    for number, _ in spec.service.published if spec.service else ():
        tx.delete(publications, str(number))


def publish(tx: Transaction, spec: JobSpec) -> None:
    """Replace a service's published ports with those of `spec`.

    A port that another service has taken is left out, which can happen only in a rollback.
    """
    withdraw(tx, spec.name)
    for number, port in spec.service.published if spec.service else ():
        if tx.get(publications, str(number)) is None:
            tx.put(publications, str(number), Publication(number, spec.name, port))


def is_blocked_by(view: View, task: tasks.Task) -> bool:
    """Return whether a task listens on a published port, which its node needs to bind.

    A port on a container's own IP address does not count.
    """
    return any(each.host != task.ip and view.get(publications, str(each.port)) for _, each in task.addresses)


@app.long_query(name="addresses", role="reader")
def addresses(view: View, reference: str) -> Steps[list[ServiceAddress]]:
    """Return the address of each port of each healthy task of a service, in slot order."""
    job = jobs.resolve(view, reference)
    if job.rollout is None:
        raise Conflict(f"job {job.name} is a batch job, and only a service has addresses")
    serving = sorted((task for _, task in view.find(tasks.serving, job.name)), key=lambda task: task.slot)
    return (yield from collect(each for task in serving for each in _addresses_of(view, task)))


def _addresses_of(view: View, task: tasks.Task) -> Iterator[ServiceAddress]:
    service = jobs.spec_of(view, task.job, task.iteration).service
    targets = {port.name: port.target for port in service.ports} if service else {}
    for port, address in task.addresses:
        direct = task.ip and f"{task.ip}:{targets.get(port) or address.port}"
        yield ServiceAddress(task.id, nodes.name_of(view, task.node or ""), port, str(address), direct)

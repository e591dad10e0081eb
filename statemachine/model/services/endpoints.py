"""Published ports: which service each leads to, and where that service's healthy tasks are."""

from collections.abc import Iterator, Sequence

import msgspec

from statemachine.kernel.app import App
from statemachine.kernel.errors import Conflict
from statemachine.kernel.public import public
from statemachine.kernel.records import Record
from statemachine.kernel.steps import Steps, collect
from statemachine.kernel.tables import watchable
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View
from statemachine.model.cluster import nodes
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.jobs.spec import JobSpec

app = App("raftctl.publications")

MAX_PUBLISHED = 512
ALL = "all"


class Publication(Record):
    number: int
    job: str
    port: str


@public
class ServiceAddress(msgspec.Struct, frozen=True):
    """One port of one healthy task."""

    task: str
    node: str
    port: str
    address: str
    container_address: str | None = None
    """Where nodes that run containers, and containers, can reach it directly."""


publications = watchable(app.table("publications", Publication), "runner")
"""By number."""
by_job = watchable(publications.index("job", lambda publication: publication.job), "runner")
everything = watchable(publications.index("all", lambda _: ALL), "runner")
"""What each node watches."""


def check(view: View, new: Sequence[JobSpec]) -> None:
    """Whether these could take the place of their namesakes."""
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
    for key, _ in list(tx.find(by_job, name)):
        tx.delete(publications, key)


def free_ports_for(tx: Transaction, spec: JobSpec) -> None:
    """Take the ports that this spec publishes from whichever jobs have them."""
    for number, _ in spec.service.published if spec.service else ():
        tx.delete(publications, str(number))


def publish(tx: Transaction, spec: JobSpec) -> None:
    """A rollback goes without a port that another job has taken since."""
    withdraw(tx, spec.name)
    for number, port in spec.service.published if spec.service else ():
        if tx.get(publications, str(number)) is None:
            tx.put(publications, str(number), Publication(number, spec.name, port))


def is_blocked_by(view: View, task: tasks.Task) -> bool:
    """Whether it has a port that its node needs to bind. One at a container's own address is not the node's."""
    return any(each.host != task.ip and view.get(publications, str(each.port)) for _, each in task.addresses)


@app.long_query(name="addresses", role="reader")
def addresses(view: View, reference: str) -> Steps[list[ServiceAddress]]:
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

"""What a service asks for, beyond what any job does."""

import re
from collections.abc import Iterator
from typing import Literal

from statemachine.kernel.records import Record
from statemachine.model.names import in_variable
from statemachine.model.texts import quoted

MAX_REPLICAS = 1000
MAX_PORTS = 16
MAX_PORT_NAME = 32
_PORT_NAME = re.compile(rf"[A-Za-z][A-Za-z0-9_-]{{0,{MAX_PORT_NAME - 1}}}")
_PATH = re.compile(r"/[!-~]{0,2000}")


class PortSpec(Record):
    name: str
    target: int | None = None

    @property
    def variable(self) -> str:
        return f"RAFTCTL_PORT_{in_variable(self.name)}"


class HealthSpec(Record):
    """A GET of `path` on `port`, a connection to `port`, or a command. With none, a task has only to keep running."""

    port: str | None = None
    path: str | None = None
    command: tuple[str, ...] = ()
    interval: float = 1.0
    timeout: float = 2.0
    failures: int = 3
    restart_after: float = 30.0


class UpdateSpec(Record):
    parallelism: int = 1
    order: Literal["start-first", "stop-first"] = "start-first"
    timeout: float = 120.0
    on_failure: Literal["rollback", "pause"] = "rollback"


class Service(Record):
    ports: tuple[PortSpec, ...] = ()
    published: tuple[tuple[int, str], ...] = ()
    """Each port that every node accepts on, with the name of the one that it leads to."""
    health: HealthSpec = HealthSpec()
    update: UpdateSpec = UpdateSpec()


def rules(service: Service, replicas: int) -> Iterator[tuple[str, object, str]]:
    """Each with its field, whether it holds, and its words."""
    names, health, update = [port.name for port in service.ports], service.health, service.update
    yield "replicas", 0 <= replicas <= MAX_REPLICAS, f"a service has from 0 to {MAX_REPLICAS:,} replicas"
    yield "ports", max(len(names), len(service.published)) <= MAX_PORTS, f"a service may have {MAX_PORTS} ports"
    for number, port in enumerate(service.ports):
        field = f"ports.{port.name}"
        yield (
            field,
            _PORT_NAME.fullmatch(port.name),
            "a port's name is a letter, then up to 31 of those, digits, - and _",
        )
        yield (
            field,
            all(port.variable != other.variable for other in service.ports[:number]),
            f"two ports would be in {port.variable}",
        )
        yield f"{field}.target", port.target is None or 0 < port.target < 65536, "a port is from 1 to 65535"
    for number, (published, name) in enumerate(service.published):
        field = f"ports.{name}.publish"
        yield field, 0 < published < 65536 and name in names, "a port is from 1 to 65535"
        yield field, published not in dict(service.published[:number]), f"port {published} is published twice"
    known = f"Its ports are {', '.join(names)}" if names else "It has no `ports`"
    yield (
        "health.port",
        health.port in (None, *names),
        f"the health check is on an unknown port, {quoted(health.port or '')}. {known}",
    )
    yield "health.http", health.path is None or _PATH.fullmatch(health.path), "`http` takes a path, such as /healthz"
    yield "health", health.path is None or health.port, f"the health check needs a `port`. {known}"
    yield "health", not (health.command and health.port), "a health check is one of `http`, `tcp` and `command`"
    yield "health.command", not any("\0" in word for word in health.command), "a command cannot hold a NUL character"
    for name in ("interval", "timeout", "restart_after"):
        yield f"health.{name}", 0.05 <= getattr(health, name) <= 86400, "this is from 50ms to a day"
    yield "health.failures", 1 <= health.failures <= 1000, "this is from 1 to 1,000"
    yield "update.parallelism", update.parallelism >= 1, "parallelism must be at least 1"
    yield "update.timeout", 1 <= update.timeout <= 86400, "an update's timeout is from a second to a day"

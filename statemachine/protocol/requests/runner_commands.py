"""How a runner calls a command for its own node.

A command that is declared with `role="runner"` takes a node's ID as its first argument. The runner sends the other
arguments, and the gateway fills in the ID from the runner's link, so that no runner can act for another node.
These calls have no request IDs, so the commands must be safe to repeat.
"""

from typing import Annotated, Any, ClassVar, Concatenate

import msgspec
from msgspec.structs import astuple

from statemachine.kernel.app import combine
from statemachine.kernel.commands import Command, P, T
from statemachine.kernel.errors import Denied
from statemachine.model import builtin
from statemachine.model.cluster import drains, heartbeats
from statemachine.model.containers import subnets
from statemachine.model.disks import leases, provisioning
from statemachine.model.jobs import reconciler
from statemachine.protocol.rpc import Request, RunnerRequest

_RUNNER_COMMANDS = {name: each for name, each in combine(builtin.APPS).commands.items() if each.role == "runner"}


class RunnerCommand(RunnerRequest[Any], tag="RunnerCommand"):
    """Calls a command that is declared for runners. `arguments` are the ones that follow the node's ID."""

    name: str
    arguments: Annotated[tuple[msgspec.Raw, ...], msgspec.Meta(max_length=32)]

    @property
    def command(self) -> Command[..., Any]:
        if self.name not in _RUNNER_COMMANDS:
            raise Denied(f"this gateway has no command for runners called {self.name[:200]}", code="not_for_runners")
        return _RUNNER_COMMANDS[self.name]

    def decode_answer(self, answer: bytes) -> Any:
        return self.command.unpack_result(answer)


class LegacyRunnerCommand(RunnerRequest[Any], tag="Request"):
    """The base of release 0.1's requests that each stand for one command. The fields are the command's arguments."""

    command: ClassVar[Command[..., Any]]
    implied: ClassVar[tuple[object, ...]]
    """The command's last arguments, which the request has no fields for."""

    @property
    def arguments(self) -> tuple[object, ...]:
        return *astuple(self), *self.implied

    def decode_answer(self, answer: bytes) -> Any:
        return self.command.unpack_result(answer)


def _legacy(tag: str, command: Command[..., Any], *fields: Any, implied: tuple[object, ...] = ()) -> Any:
    """Define a request of release 0.1. Each field is a name, or a name, a type and a default."""
    typed = [(field, msgspec.Raw) if isinstance(field, str) else field for field in fields]
    namespace = {"command": command, "implied": implied}
    return msgspec.defstruct(tag, typed, bases=(LegacyRunnerCommand,), namespace=namespace, tag=tag, module=__name__)


LEGACY_REQUESTS = (
    _legacy("ReportTasks", reconciler.report, "reports"),
    _legacy("ReportVolume", provisioning.report, "report"),
    _legacy("ReportMount", provisioning.report_mount, "disk", "token", "trouble"),
    _legacy("ReportUnmount", leases.report_unmount, "disk", "token", "trouble"),
    _legacy("ClaimLeases", leases.claim, "task"),
    _legacy("RenewLeases", leases.renew, "task", ("before_stop", bool, False)),
    _legacy("ReportAbilities", heartbeats.report_driver_statuses, "abilities"),
    _legacy("AssignSubnet", subnets.assign, "host"),
    _legacy("DrainMe", drains.begin, "patience", implied=(True, False)),
)
"""The requests that release 0.1 has in place of `RunnerCommand`. Do not add to them.

They are sent as well as accepted, because during an upgrade either the runner or its gateway may run that release.
`DrainMe` is the only way for a runner to call `drains.begin`, which is otherwise for admins.
"""


def runner_command(command: Command[Concatenate[str, P], T], /, *args: P.args, **kwargs: P.kwargs) -> Request[T]:
    """Return the request by which a runner calls `command`, given the arguments that follow the node's ID."""
    arguments = astuple(command.unpack(command.pack("", *args, **kwargs)))[1:]
    for kind in LEGACY_REQUESTS:
        if kind.command is command:
            legacy: LegacyRunnerCommand = kind(*arguments[: len(kind.__struct_fields__)])
            if legacy.arguments == arguments:
                return legacy
    return RunnerCommand(command.name, arguments)


def arguments_for(node_id: str, request: RunnerCommand | LegacyRunnerCommand) -> tuple[Any, ...]:
    """Return all the arguments of a runner's call, beginning with its node's ID. Raises `Invalid` for bad ones."""
    return astuple(request.command.unpack(msgspec.Raw(msgspec.msgpack.encode((node_id, *request.arguments)))))

"""A runner calls commands for its own node only, and still uses the requests that release 0.1 has for some."""

import msgspec
import pytest

import statemachine as sm
from statemachine.model.cluster import disk_space, drains, heartbeats, upgrades
from statemachine.model.containers import subnets
from statemachine.model.disks import leases, provisioning
from statemachine.model.disks.records import VolumeState
from statemachine.model.jobs import reconciler
from statemachine.protocol.requests.runner_commands import LEGACY_REQUESTS, RunnerCommand, arguments_for, runner_command
from tests.errors import raises_code
from tests.statemachine.replica.consensus.test_roles import ask
from tests.statemachine.simulated import leaders_view, stop

SEEN = provisioning.VolumeReport("v", VolumeState.READY, True)
SPACE = disk_space.DiskSpace(disk_space.FreeSpace(100))
CALLS_OF_0_1 = [
    (reconciler.report, [()], {"type": "ReportTasks", "reports": []}),
    (provisioning.report, [SEEN], {"type": "ReportVolume", "report": msgspec.to_builtins(SEEN)}),
    (provisioning.report_mount, ["d", 7, None], {"type": "ReportMount", "disk": "d", "token": 7, "trouble": None}),
    (leases.report_unmount, ["d", 7, "busy"], {"type": "ReportUnmount", "disk": "d", "token": 7, "trouble": "busy"}),
    (leases.claim, ["t"], {"type": "ClaimLeases", "task": "t"}),
    (leases.renew, ["t", False], {"type": "RenewLeases", "task": "t"}),
    (leases.renew, ["t", True], {"type": "RenewLeases", "task": "t", "before_stop": True}),
    (heartbeats.report_driver_statuses, [()], {"type": "ReportAbilities", "abilities": []}),
    (subnets.assign, ["10.0.0.1"], {"type": "AssignSubnet", "host": "10.0.0.1"}),
    (drains.begin, [5, True], {"type": "DrainMe", "patience": 5}),
]


@pytest.mark.parametrize(
    ("command", "arguments", "sent"), CALLS_OF_0_1, ids=[sent["type"] for *_, sent in CALLS_OF_0_1]
)
def test_the_requests_of_release_0_1_are_sent_and_understood(command, arguments, sent):
    wire = msgspec.msgpack.encode(sent)
    (kind,) = (kind for kind in LEGACY_REQUESTS if kind.__name__ == sent["type"])
    received = msgspec.msgpack.decode(wire, type=kind)

    assert msgspec.msgpack.encode(runner_command(command, *arguments)) == wire
    assert received.command is command
    assert command.pack(*arguments_for("n2", received)) == command.pack("n2", *arguments)


@pytest.fixture
def cluster(attended):
    """Has a stopped runner, `n2`, as which the tests speak."""
    cluster = attended(1, 1)
    stop(cluster, cluster.nodes["n2"])
    return cluster


def test_a_new_command_needs_no_request_and_is_called_for_the_node_that_has_the_link(cluster):
    request = runner_command(disk_space.report, SPACE)

    ask(cluster, request, runner="n2")

    assert type(request) is RunnerCommand
    assert list(leaders_view(cluster).items(disk_space.by_node)) == [("n2", SPACE)]


def test_a_new_command_waits_for_the_upgrade(cluster, monkeypatch):
    monkeypatch.setattr(upgrades, "is_done", lambda view: False)

    with pytest.raises(sm.Conflict, match=disk_space.report.name):
        ask(cluster, runner_command(disk_space.report, SPACE), runner="n2")


@pytest.mark.parametrize("request_", [runner_command(heartbeats.stop), runner_command(drains.begin, 5, False)], ids=str)
def test_a_command_that_is_not_declared_for_runners_is_refused(cluster, request_):
    with raises_code("not_for_runners", request_.name):
        ask(cluster, request_, runner="n2")


def test_bad_arguments_are_refused_by_the_gateway(cluster):
    with raises_code("bad_arguments", disk_space.report.name):
        ask(cluster, RunnerCommand(disk_space.report.name, ("n1", SPACE)), runner="n2")

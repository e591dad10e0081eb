"""A runner is shown its own volumes and leases, and may read another's volume only to move it."""

import pytest

from statemachine import Denied
from statemachine.model.cluster import nodes
from statemachine.model.disks import leases, migration, provisioning, records as disks
from statemachine.protocol.requests.cluster import ReadVolume
from statemachine.protocol.requests.store import Watch
from statemachine.replica.api import authorization
from tests.statemachine.model.disk_world import DiskWorld, batch
from tests.statemachine.replica.consensus.test_roles import submit
from transports.link import Identity


@pytest.fixture
def site():
    site = DiskWorld()
    for runner in ("r1", "r2"):
        site.join(runner, role=nodes.RUNNER)
    site.make()
    return site


def may(site, runner, request):
    try:
        authorization.check(site.app, site.view, Identity(runner, nodes.RUNNER, f"{runner}-key"), request)
    except Denied:
        return False
    return True


@pytest.mark.parametrize("index", [disks.by_node, leases.by_node], ids=["volumes", "leases"])
def test_a_runner_watches_only_its_own(site, index):
    assert may(site, "r1", Watch(index.table.name, index.name, "r1"))
    assert not may(site, "r1", Watch(index.table.name, index.name, "r2"))
    assert not may(site, "r1", Watch(index.table.name, None, "r1"))


def test_a_runner_proposes_nothing_about_disks_by_itself(site):
    for request in [
        submit(leases.report_unmount, "a", "data", 1, None),
        submit(migration.begin, "data", "r1"),
        submit(provisioning.remove, "data"),
    ]:
        assert not may(site, "r1", request)


def test_a_volume_is_read_only_by_the_target_of_its_move_and_only_while_nobody_holds_it(site):
    site.make("secret")
    site.ask_for(batch())
    incoming = site.move("r1")
    read = ReadVolume("a", site.volume().id, incoming, 0)
    assert not may(site, "r1", read)

    site.finish()
    assert may(site, "r1", read)
    assert not may(site, "r2", read)
    assert not may(site, "r1", ReadVolume("a", site.volume("secret").id, incoming, 0))

    site.do(migration.cancel, "data", "it was cancelled")
    assert not may(site, "r1", read)

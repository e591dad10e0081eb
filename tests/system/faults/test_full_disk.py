"""A manager whose disk fills up."""

import pytest

from tests.system.faults.checks import assert_agreement, assert_nothing_lost
from tests.system.faults.clients import Writers
from tests.system.faults.disks import SmallDisk
from tests.system.harness import eventually


@pytest.mark.thorough
def test_a_manager_on_a_full_disk_writes_into_its_reserve_then_waits_for_room_and_never_stops(cluster, mount):
    disk = mount(SmallDisk)
    cramped = cluster.add(data_dir=disk.path / "node")
    disk.fill()
    with cramped.connect() as client:
        for number in range(200):
            client.kv.put("small", bytes([number]) * 1000)
    disk.free()
    others = [cluster.add(), cluster.add()]

    with Writers(others) as writers, others[0].connect() as client:
        disk.fill()
        for _ in range(5):
            client.kv.put("large", bytes(2**20))
        eventually(lambda: "full" in cramped.check("log").detail)
        eventually(lambda: cluster.leader() in others)
        writers.await_writes()
        assert not cramped.check("disk").ok

        disk.free()
        eventually(cramped.is_healthy)

    cramped.kill()
    cluster.start(cramped)
    assert_nothing_lost(cramped, writers.acknowledged)
    assert_agreement(*cluster.nodes)

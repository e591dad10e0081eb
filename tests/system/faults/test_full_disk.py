"""A manager whose disk fills up."""

import pytest

from tests.system.faults.checks import assert_agreement, assert_nothing_lost
from tests.system.faults.clients import Writers
from tests.system.faults.disks import SmallDisk
from tests.system.harness import eventually


@pytest.mark.thorough
def test_a_full_disk_stops_one_manager_which_comes_back_whole(cluster, mount):
    disk = mount(SmallDisk)
    cramped = cluster.add(data_dir=disk.path / "node")
    others = [cluster.add(), cluster.add()]

    with Writers(others) as writers:
        writers.await_writes()
        disk.fill()
        eventually(lambda: not cramped.is_running)
        writers.await_writes()

    checks = {check["name"]: check for check in cramped.json("status", code=1)["checks"]}
    assert not checks["disk"]["ok"]
    check = checks["daemon"]
    assert f"{cramped.data_dir}/raft/log.db" in check["detail"]
    assert "disk is full" in check["detail"]

    disk.free()
    cluster.start(cramped)

    assert_nothing_lost(cramped, writers.acknowledged)
    assert_agreement(*cluster.nodes)

"""Where tasks may go, given the disk space that nodes have reported."""

import pytest

from statemachine.kernel.errors import Invalid
from statemachine.model.cluster import disk_space, heartbeats, roles
from statemachine.model.cluster.disk_space import DiskSpace, FreeSpace
from statemachine.model.resources import Resources
from tests.statemachine.model.world import join_request

GIB = 2**30
SHORT = FreeSpace(0, "3 MiB is free in /data")


def report(world, node, data, other_users=None):
    world.call(disk_space.report, node, DiskSpace(data, other_users))
    world.settle()


def test_a_node_that_is_out_of_disk_space_gets_no_task_until_it_has_room(world):
    report(world, "a", SHORT)
    world.start()

    assert not world.place(world.tasks()[0], "a")
    assert world.why() == ["no_node_available"]
    assert world.reason("no_node_available").nodes == {"disk_full": 1}

    report(world, "a", FreeSpace(GIB))

    assert [task.node for task in world.running()] == ["a"]


def test_a_shortage_is_one_event_however_often_it_is_reported(world):
    for space in (SHORT, FreeSpace(0, "2 MiB is free in /data"), FreeSpace(GIB), FreeSpace(2 * GIB)):
        report(world, "a", space)

    [warning] = world.events("warning")
    assert SHORT.shortage in warning
    assert sum("disk space" in event for event in world.events("node")) == 1


def test_tasks_that_state_their_disk_space_share_what_a_node_has(world):
    report(world, "a", FreeSpace(5 * GIB))

    world.start(slots=3, concurrency=3, needs=Resources(100, disk_space=2 * GIB))

    assert len(world.running()) == 2
    assert world.why() == ["no_node_available"]
    assert world.reason("no_node_available", "2 GiB").nodes == {"no_disk_space": 1}
    world.end_running()
    assert len(world.running()) == 1


def test_a_node_that_has_never_reported_gets_only_tasks_that_state_no_disk_space(world):
    world.start("limited", needs=Resources(100, disk_space=1))
    world.start("plain")

    assert [task.job for task in world.running()] == ["plain"]


def test_a_full_directory_for_other_users_holds_back_only_their_tasks(world):
    world.call(disk_space.report, "a", DiskSpace(FreeSpace(GIB), SHORT))
    description = heartbeats.NodeDescription(join_request("a").address, "1.0", Resources(2000), user="root")
    world.call(heartbeats.register, "a", "a", description, None)

    for name, user in (("own", None), ("root", "root"), ("other", "nobody")):
        world.start(name, user=user)

    assert [task.job for task in world.running()] == ["own", "root"]


def test_a_global_job_waits_for_a_node_that_is_out_of_disk_space(world):
    world.join("b")
    report(world, "b", SHORT)
    world.start(mode="global")
    world.end_running()

    report(world, "b", FreeSpace(GIB))

    assert [task.node for task in world.running()] == ["b"]


def test_the_report_of_a_removed_node_is_deleted(world):
    world.join("b", role="runner")
    report(world, "b", SHORT)

    roles.erase(world.transaction(), "b")

    assert world.view.get(disk_space.by_node, "b") is None


def test_a_negative_disk_space_is_refused(world):
    with pytest.raises(Invalid, match="disk space"):
        world.submit(needs=Resources(100, disk_space=-1))

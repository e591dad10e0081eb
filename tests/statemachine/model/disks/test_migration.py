"""Moving a local disk, by itself or in a drain."""

import pytest

from statemachine import Conflict
from statemachine.model.cluster import heartbeats, nodes, roles
from statemachine.model.disks import migration, provisioning, records as disks, views as disk_views
from statemachine.model.jobs.tasks import TaskState
from tests.statemachine.model.disk_world import BLOCK, SHARED, batch, database


def test_a_disk_changes_owner_in_the_command_that_reports_its_copy_whole(site):
    site.move("b")
    site.ask_for(batch())
    site.tell(site.incoming(), copied=5, total=10)
    assert (site.disk().node, site.disk().move.copied) == ("a", 5)
    assert site.why("job") == ["disk_moving"]
    assert site.reason("disk_moving", "disk data", "to b")

    site.tell(site.incoming(), is_done=True)

    assert site.copies() == [("a", "doomed"), ("b", "ready")]
    assert (site.disk().move, site.task_of().node) == (None, "b")


def test_a_copy_begins_only_when_a_batch_task_has_ended_and_goes_before_the_waiters(site):
    site.ask_for(batch(slots=2))
    site.move("b")
    site.tell(site.incoming(), is_done=True)
    assert (site.incoming().state, site.stopping()) == ("awaited", [])

    site.finish()

    assert (site.incoming().state, site.lease()) == ("filling", None)


def test_a_service_is_stopped_for_a_move_and_starts_again_on_the_new_node(site):
    site.deploy(database())

    site.move("b")
    assert site.stopping() == site.running() == [site.task_of()]
    site.finish(state=TaskState.STOPPED)
    assert site.running() == []

    site.tidy()
    assert [task.node for task in site.running()] == ["b"]


def test_asking_for_a_move_again_joins_it_and_other_moves_are_refused(site):
    site.make("nfs", SHARED)
    site.create("new")
    site.go_down("c")
    assert site.move("a") is None
    for node, name, cause in ("c", "data", "c is down"), ("b", "nfs", "is shared"), ("b", "new", "not been made"):
        with pytest.raises(Conflict, match=cause):
            site.move(node, name)

    assert site.move("b") == site.move("b")
    with pytest.raises(Conflict, match="is being moved to b"):
        site.move("a")


INTERRUPTIONS = {
    "it was cancelled": lambda site: site.do(migration.cancel, "data", "it was cancelled"),
    "no space left": lambda site: site.tell(site.incoming(), error="no space left"),
    "a is down": lambda site: site.go_down("a"),
    "b is down": lambda site: site.go_down("b"),
    "b is stopped": lambda site: site.do(heartbeats.stop, "b"),
}


@pytest.mark.parametrize("why", INTERRUPTIONS)
def test_an_interrupted_move_leaves_the_source_whole_and_can_be_repeated(site, why):
    site.move("b")
    copy = site.incoming()

    INTERRUPTIONS[why](site)
    site.tell(copy, is_done=True)

    assert site.copies() == [("a", "ready"), ("b", "doomed")]
    site.come_back("a")
    site.come_back("b")
    assert site.disk().reason == f"its last move was called off: {why}"
    assert site.move("b") != copy.id
    site.tidy()
    assert (site.copies(), site.disk().reason) == ([("b", "ready")], None)


def test_a_disk_is_never_handed_to_a_node_that_is_being_removed(site):
    site.move("b")
    site.call(roles.begin_removal, "b")

    site.tell(site.incoming(), is_done=True)

    assert site.copies() == [("a", "ready"), ("b", "doomed")]


def test_removing_a_disk_in_the_middle_of_a_move_deletes_both_copies(site):
    site.move("b")

    site.do(provisioning.remove, "data")

    assert site.copies() == [("a", "doomed"), ("b", "doomed")]


def test_a_recovery_forgets_a_move_and_has_neither_copy_deleted(site):
    site.join("r", role=nodes.RUNNER)
    site.move("r")

    site.recover()

    assert site.copies() == [("a", "ready")]
    assert "restored or recovered" in site.disk().reason


def test_a_plain_drain_stops_a_service_and_leaves_its_disk(site):
    site.deploy(database())

    site.drain("a")
    site.end(site.task_of())
    assert site.drain_progress().holdups == ["disk data: it is being released"]
    site.unmount()

    progress = site.drain_progress()
    assert (progress.tasks, progress.disks, progress.staying, site.running()) == (0, 0, ["data"], [])
    assert site.reason("disk_node_unavailable", "on a", job="db").nodes == {"cordoned": 1}


def test_a_service_on_a_shared_disk_is_drained_stop_first(site):
    site.make("nfs", SHARED)
    site.deploy(database(on=["nfs"]))
    old = site.task_of("nfs")

    site.drain(old.node)
    assert [task.id for task in site.tasks() if not task.state.is_final] == [old.id] and site.stopping()

    site.finish("nfs", TaskState.STOPPED)
    assert site.task_of("nfs").node != old.node


def test_a_drain_moves_a_jobs_disks_together_to_a_node_that_suits_it(site):
    site.make("logs")
    for node in "ac":
        site.come_back(node, ssd="yes")
    site.deploy(database(on=["data", "logs"], constraints=(("ssd", "yes"),)))

    site.empty("a")
    site.finish(state=TaskState.STOPPED)
    assert site.drain_progress().disks == 2
    site.tidy()

    assert site.copies() == [("c", "ready")] * 2
    assert (site.task_of().node, site.drain_progress().disks) == ("c", 0)
    site.remove_node("a")


def test_a_drain_sends_a_directory_where_the_block_disk_of_its_job_can_follow(site):
    for node in "ac":
        site.run_as_root(node)
    site.make("image", BLOCK)
    site.ask_for(database(on=["data", "image"]))

    site.empty("a")

    assert site.incoming("data").node == site.incoming("image").node == "c"


def test_a_drain_also_moves_a_disk_that_was_still_being_made(site):
    site.create("new", node="b")
    site.empty("b")
    assert site.drain_progress("b").holdups == ["disk new: it has not been made yet"]

    site.tidy()

    assert site.disk("new").node != "b"


def test_a_drain_with_nowhere_to_go_is_stuck_until_the_job_is_changed(site):
    site.deploy(database(constraints=(("node", "a"),)))
    site.empty("a")
    site.finish(state=TaskState.STOPPED)
    progress = site.drain_progress()
    assert progress.is_stuck and progress.holdups == ["disk data: no other node suits it and its jobs"]

    site.ask_for(database("2"))
    site.tidy()

    assert site.task_of().node != "a"


def test_a_move_that_fails_in_a_drain_is_tried_again_only_when_the_drain_is_repeated(site):
    site.empty("a")
    site.tell(site.incoming(), error="no space left")
    site.tidy()
    progress = site.drain_progress()
    assert progress.is_stuck and progress.holdups == ["disk data: it could not be moved: no space left"]

    site.empty("a")
    site.tidy()

    assert site.disk().node != "a"


def test_a_recovery_that_loses_a_disks_new_node_spares_the_copy_on_its_old_one(site):
    site.move("b")
    site.tell(site.incoming(), is_done=True)

    site.recover()

    assert (site.disk().state, site.copies()) == ("lost", [])


def test_a_recovery_never_makes_again_a_disk_that_may_have_been_used_since(site):
    site.call(provisioning.create, "new", disks.DiskSpec("dir"), "a", "a")

    site.recover()

    assert disk_views.inspect_disk(site.view, "new").state == "lost"

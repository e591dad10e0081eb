"""Who is granted a disk, in what order, and when it is free again."""

import pytest

from statemachine import Conflict, Denied
from statemachine.kernel.transaction import SECOND
from statemachine.model.cluster import heartbeats, nodes
from statemachine.model.disks import leases, provisioning, records as disks
from statemachine.model.jobs.tasks import TaskState
from statemachine.model.kv import sessions
from statemachine.model.resources import Resources
from tests.errors import raises_code
from tests.statemachine.model.disk_world import HOLD, SHARED, TERM, batch, database
from tests.statemachine.model.service_world import service

WHOLE_NODE = Resources(2000)


@pytest.fixture
def nfs(disk_world):
    disk_world.make("nfs", SHARED)
    return disk_world


def queue(disk_world, *specs):
    for spec in specs:
        disk_world.ask_for(spec)


def test_the_command_that_places_a_task_grants_its_lease_and_only_on_the_disks_node(disk_world):
    disk_world.submit(disks=batch().disks)
    [task] = disk_world.tasks()

    assert not disk_world.place(task, "b") and disk_world.lease() is None
    assert disk_world.place(task, "a")
    assert (disk_world.lease().task, disk_world.lease().node, disk_world.disk().state) == (task.id, "a", "leased")


def test_the_gate_refuses_a_second_holder_and_one_that_jumps_the_line(disk_world):
    disk_world.submit("first", disks=batch().disks)
    disk_world.submit("second", disks=batch().disks)
    first, second = disk_world.tasks()

    assert not disk_world.place(second, "a")
    assert disk_world.place(first, "a")
    assert not disk_world.place(second, "a")


def test_a_task_gets_all_of_its_disks_or_none(disk_world):
    disk_world.make("logs")
    queue(disk_world, batch("one", ["logs"]), batch("both", ["data", "logs"]))
    assert disk_world.lease("data") is None
    assert disk_world.reason("disk_leased", "disk logs", job="both")

    disk_world.finish("logs")

    assert disk_world.holder("data") == disk_world.holder("logs") == "both"


def test_waiters_are_served_in_turn_with_growing_tokens(disk_world):
    queue(disk_world, *map(batch, "zmax"))
    assert disk_world.disk().waiting == list("max")

    grants = []
    while lease := disk_world.lease():
        grants.append(lease)
        disk_world.finish()

    assert [lease.job for lease in grants] == list("zmax")
    assert [lease.token for lease in grants] == sorted({lease.token for lease in grants})


def test_a_job_of_many_slots_runs_one_at_a_time_and_goes_to_the_back_after_each(disk_world):
    queue(disk_world, batch("many", slots=5, concurrency=5), batch("small"))
    order = []
    while holder := disk_world.holder():
        assert len(disk_world.running()) == 1
        order.append(holder)
        disk_world.finish()

    assert order.index("small") <= 2 and len(order) == 6


def test_a_job_that_needs_two_disks_is_not_starved_by_jobs_that_need_one(disk_world):
    disk_world.make("logs")
    queue(disk_world, batch("one", ["logs"]), batch("both", ["data", "logs"]), batch("later"))

    assert disk_world.why("later") == ["disk_queued"]
    assert disk_world.reason("disk_queued", "job both", "disk data", job="later")


@pytest.mark.parametrize("hindrance", ["constraint", "disks apart", "service", "failed unmount"])
def test_a_waiter_that_cannot_run_keeps_its_place_and_holds_up_nobody(disk_world, hindrance):
    disk_world.make("logs", node="b" if hindrance == "disks apart" else "a")
    if hindrance == "service":
        disk_world.deploy(database(on=["logs"]))
    elif hindrance == "failed unmount":
        disk_world.ask_for(batch("old", ["logs"]))
        disk_world.end(disk_world.task_of("logs"), TaskState.SUCCEEDED)
        disk_world.unmount("logs", "it is busy")
    constraints = (("gpu", "yes"),) if hindrance == "constraint" else ()

    queue(disk_world, batch("stuck", ["data", "logs"], constraints=constraints), batch("later"))

    assert (disk_world.holder(), disk_world.disk().waiting) == ("later", ["stuck"])


@pytest.mark.parametrize("kind", [batch, database])
def test_a_waiter_that_is_stopped_leaves_the_queue(disk_world, kind):
    queue(disk_world, batch("first"), kind(name="gone"), batch("last"))

    disk_world.stop("gone")
    disk_world.remove("gone")
    disk_world.finish()

    assert disk_world.holder() == "last"
    assert list(disk_world.view.values(disks.waiters)) == []


def test_the_next_waiter_is_woken_when_the_first_is_changed_so_that_it_cannot_run(disk_world):
    disk_world.deploy(service(replicas=1, name="hog", needs=Resources(1000), constraints=(("node", "a"),)))
    queue(disk_world, database(needs=WHOLE_NODE), batch("small"))
    assert disk_world.holder() is None

    disk_world.ask_for(database("2", constraints=(("gpu", "yes"),)))

    assert disk_world.holder() == "small"


def test_a_lease_is_released_only_once_its_task_has_ended_and_the_unmount_is_confirmed(disk_world):
    queue(disk_world, batch("first"), batch("second"))
    with raises_code("lease_in_use"):
        disk_world.unmount()

    disk_world.end(disk_world.task_of(), TaskState.SUCCEEDED)
    assert (disk_world.holder(), disk_world.disk().state) == ("first", "releasing")
    assert disk_world.why("second") == ["disk_releasing"]
    assert disk_world.reason("disk_releasing", "disk data", "for a ", job="second")

    disk_world.unmount()
    assert disk_world.holder() == "second"


def test_a_repeated_report_of_an_unmount_does_not_free_the_next_lease(disk_world):
    queue(disk_world, batch("first"), batch("second"))
    old = disk_world.lease()
    disk_world.finish()
    disk_world.end(disk_world.task_of(), TaskState.SUCCEEDED)

    disk_world.do(leases.report_unmount, "a", "data", old.token, None)

    assert disk_world.holder() == "second"


def test_another_node_may_not_act_on_a_lease(disk_world):
    disk_world.ask_for(batch())
    lease = disk_world.lease()
    disk_world.end(disk_world.task_of(), TaskState.SUCCEEDED)

    for command, *arguments in [
        (leases.claim, lease.task),
        (leases.renew, lease.task, False),
        (leases.report_unmount, "data", lease.token, None),
        (provisioning.report_mount, "data", lease.token, "it is broken"),
    ]:
        with pytest.raises(Denied):
            disk_world.call(command, "b", *arguments)


def test_a_task_that_the_cluster_has_given_up_may_not_claim_its_disks(disk_world):
    disk_world.ask_for(batch())
    task = disk_world.task_of()
    assert disk_world.call(leases.claim, "a", task.id) == leases.LeaseGrant((disk_world.lease(),), None)

    disk_world.go_down("a")
    with raises_code("lease_releasing"):
        disk_world.call(leases.claim, "a", task.id)

    disk_world.unmount()
    with raises_code("lease_not_held"):
        disk_world.call(leases.claim, "a", task.id)


def test_an_unmount_that_fails_keeps_the_lease_and_shows_the_reason_once(disk_world):
    queue(disk_world, batch("first"), batch("second"))
    disk_world.end(disk_world.task_of(), TaskState.SUCCEEDED)

    for _ in range(3):
        disk_world.unmount(error="it is busy")

    assert (disk_world.holder(), disk_world.disk().reason) == ("first", "it is busy")
    assert disk_world.why("second") == ["disk_unmount_failed"]
    assert disk_world.reason("disk_unmount_failed", "disk data", "on a", "it is busy", job="second")
    assert disk_world.events("warning") == ["data stays leased: it is busy"]
    disk_world.unmount()
    assert disk_world.holder() == "second"


def test_a_job_waits_for_its_disks_node_however_long_and_says_so(disk_world):
    disk_world.ask_for(batch())
    first = disk_world.lease()

    disk_world.go_down("a")
    disk_world.let_terms_run(10**6)
    assert (disk_world.running(), disk_world.lease().token) == ([], first.token)
    assert disk_world.why("job") == ["disk_node_not_ready"]
    assert disk_world.reason("disk_node_not_ready", "disk data", "on a", "down")

    disk_world.come_back("a")
    assert disk_world.running() == []
    disk_world.unmount()
    assert disk_world.task_of().node == "a" and disk_world.lease().token > first.token


@pytest.mark.parametrize("kind", [batch, database])
def test_a_job_removed_while_its_node_is_down_leaves_no_lease_once_the_node_is_back(disk_world, kind):
    disk_world.ask_for(kind(name="job"))
    disk_world.go_down("a")
    disk_world.stop("job")
    disk_world.remove("job")
    assert disk_world.states() == {} and disk_world.disk().reason == "a is down"

    disk_world.come_back("a")
    disk_world.tidy()

    assert (disk_world.lease(), disk_world.disk().state, disk_world.disk().waiting) == (None, "ready", [])


def test_a_shared_disk_is_taken_over_only_when_its_lease_has_expired(nfs):
    nfs.deploy(database(on=["nfs"]))
    first = nfs.lease("nfs")

    nfs.go_down(first.node)
    nfs.let_terms_run(TERM / 2 - 0.001)
    assert nfs.running() == []
    assert nfs.reason("disk_releasing", f"for {first.node} ", "lapse", job="db")

    nfs.let_terms_run(0.001)
    assert nfs.lease("nfs").node != first.node and nfs.lease("nfs").token > first.token
    with pytest.raises(Conflict):
        nfs.call(leases.renew, first.node, first.task, False)


def test_a_renewal_extends_a_term_and_none_shortens_it(nfs):
    nfs.ask_for(batch(on=["nfs"]))
    lease = nfs.lease("nfs")

    nfs.let_terms_run(TERM - 1)
    assert nfs.call(leases.renew, lease.node, lease.task, False).ttl == TERM * SECOND
    nfs.let_terms_run(TERM - 1)
    assert nfs.call(leases.renew, lease.node, lease.task, True).ttl == sessions.MAX_TTL
    nfs.call(leases.renew, lease.node, lease.task, False)
    nfs.let_terms_run(sessions.MAX_TTL / SECOND - 1)
    assert nfs.lease("nfs") == lease

    nfs.let_terms_run(1)
    assert nfs.tasks()[0].reason == "its lease on disk nfs lapsed"


def test_an_expiry_frees_a_tasks_shared_disk_and_not_its_local_one(nfs):
    nfs.ask_for(batch(on=["data", "nfs"]))

    nfs.let_terms_run(TERM)

    assert (nfs.disk("nfs").state, nfs.disk("data").state) == ("ready", "releasing")
    assert list(nfs.view.values(leases.deadlines)) == []


def test_removing_a_node_does_not_free_the_shared_disk_that_it_may_still_be_writing(nfs):
    nfs.call(nodes.cordon, "a", True)
    nfs.ask_for(batch(on=["nfs"]))
    first = nfs.lease("nfs")

    nfs.remove_node(first.node)
    assert (nfs.running(), nfs.disk("nfs").reason) == ([], f"{first.node} is removed")

    nfs.let_terms_run(TERM)
    assert nfs.lease("nfs").token > first.token


def test_a_node_that_lacks_a_shared_path_costs_no_retry_and_is_avoided(nfs):
    nfs.ask_for(batch(on=["nfs"], slots=4))
    lacking = nfs.lease("nfs").node

    nfs.fail_to_mount("nfs")

    assert nfs.disk("nfs").reason == f"{lacking} cannot mount it"
    while lease := nfs.lease("nfs"):
        assert lease.node != lacking
        nfs.finish("nfs")
    assert nfs.job().completed == 4


def test_a_job_fails_once_every_node_has_lacked_the_path_and_a_mount_clears_the_mark(nfs):
    nfs.ask_for(batch(on=["nfs"]))
    for _ in "abc":
        nfs.fail_to_mount("nfs")
        nfs.wait_out_back_offs()
    assert nfs.job().state == "failed" and sorted(task.node for task in nfs.tasks()) == list("abc")

    nfs.rerun()
    lease = nfs.lease("nfs")
    nfs.do(provisioning.report_mount, lease.node, "nfs", lease.token, None)

    assert lease.had_error and f"{lease.node} cannot" not in nfs.disk("nfs").reason


def test_a_service_updates_stop_first_and_its_new_task_waits_for_the_unmount(disk_world):
    disk_world.deploy(database("1"))
    old = disk_world.task_of()

    disk_world.ask_for(database("2"))
    assert [(task.id, task.stop) for task in disk_world.running()] == [(old.id, True)]
    disk_world.end(old)
    assert disk_world.running() == []

    disk_world.unmount()
    disk_world.converge()
    assert disk_world.versions() == ["2"]


def test_a_daemon_that_is_stopped_keeps_its_task_and_its_lease(disk_world):
    disk_world.deploy(database())
    lease = disk_world.lease()

    disk_world.do(heartbeats.stop, "a")
    disk_world.come_back("a")

    assert disk_world.lease() == lease and len(disk_world.serving()) == 1


@pytest.mark.parametrize("name", ["data", "nfs"])
def test_after_a_recovery_nothing_is_granted_until_the_hold_is_over(nfs, name):
    nfs.deploy(database(on=[name]))
    old = nfs.lease(name)

    nfs.recover()
    nfs.tidy()
    nfs.let_terms_run(HOLD - 1)
    assert nfs.running() == [] and "leases_on_hold" in nfs.why("db")

    nfs.wait(1, renewing=["a"])
    nfs.settle()
    assert nfs.lease(name).token > old.token

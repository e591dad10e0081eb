"""Who is granted a disk, in what order, and when it is free again."""

import pytest

from statemachine import Conflict, Denied
from statemachine.kernel.transaction import SECOND
from statemachine.model.cluster import heartbeats, nodes
from statemachine.model.disks import leases, provisioning, records as disks
from statemachine.model.jobs.tasks import TaskState
from statemachine.model.kv import sessions
from statemachine.model.resources import Resources
from tests.statemachine.model.disk_world import HOLD, SHARED, TERM, batch, database
from tests.statemachine.model.service_world import service

WHOLE_NODE = Resources(2000)


@pytest.fixture
def nfs(site):
    site.make("nfs", SHARED)
    return site


def queue(site, *specs):
    for spec in specs:
        site.ask_for(spec)


def test_the_command_that_places_a_task_grants_its_lease_and_only_on_the_disks_node(site):
    site.submit(disks=batch().disks)
    [task] = site.tasks()

    assert not site.place(task, "b") and site.lease() is None
    assert site.place(task, "a")
    assert (site.lease().task, site.lease().node, site.disk().state) == (task.id, "a", "leased")


def test_the_gate_refuses_a_second_holder_and_one_that_jumps_the_line(site):
    site.submit("first", disks=batch().disks)
    site.submit("second", disks=batch().disks)
    first, second = site.tasks()

    assert not site.place(second, "a")
    assert site.place(first, "a")
    assert not site.place(second, "a")


def test_a_task_gets_all_of_its_disks_or_none(site):
    site.make("logs")
    queue(site, batch("one", ["logs"]), batch("both", ["data", "logs"]))
    assert site.lease("data") is None
    assert site.reason("disk_leased", "disk logs", job="both")

    site.finish("logs")

    assert site.holder("data") == site.holder("logs") == "both"


def test_waiters_are_served_in_turn_with_growing_tokens(site):
    queue(site, *map(batch, "zmax"))
    assert site.disk().waiting == list("max")

    grants = []
    while lease := site.lease():
        grants.append(lease)
        site.finish()

    assert [lease.job for lease in grants] == list("zmax")
    assert [lease.token for lease in grants] == sorted({lease.token for lease in grants})


def test_a_job_of_many_slots_runs_one_at_a_time_and_goes_to_the_back_after_each(site):
    queue(site, batch("many", slots=5, concurrency=5), batch("small"))
    order = []
    while holder := site.holder():
        assert len(site.running()) == 1
        order.append(holder)
        site.finish()

    assert order.index("small") <= 2 and len(order) == 6


def test_a_job_that_needs_two_disks_is_not_starved_by_jobs_that_need_one(site):
    site.make("logs")
    queue(site, batch("one", ["logs"]), batch("both", ["data", "logs"]), batch("later"))

    assert site.why("later") == ["disk_queued"]
    assert site.reason("disk_queued", "job both", "disk data", job="later")


@pytest.mark.parametrize("hindrance", ["constraint", "disks apart", "service", "failed unmount"])
def test_a_waiter_that_cannot_run_keeps_its_place_and_holds_up_nobody(site, hindrance):
    site.make("logs", node="b" if hindrance == "disks apart" else "a")
    if hindrance == "service":
        site.deploy(database(on=["logs"]))
    elif hindrance == "failed unmount":
        site.ask_for(batch("old", ["logs"]))
        site.end(site.task_of("logs"), TaskState.SUCCEEDED)
        site.unmount("logs", "it is busy")
    constraints = (("gpu", "yes"),) if hindrance == "constraint" else ()

    queue(site, batch("stuck", ["data", "logs"], constraints=constraints), batch("later"))

    assert (site.holder(), site.disk().waiting) == ("later", ["stuck"])


@pytest.mark.parametrize("kind", [batch, database])
def test_a_waiter_that_is_stopped_leaves_the_line(site, kind):
    queue(site, batch("first"), kind(name="gone"), batch("last"))

    site.stop("gone")
    site.remove("gone")
    site.finish()

    assert site.holder() == "last"
    assert list(site.view.values(disks.waiters)) == []


def test_the_next_waiter_is_woken_when_the_first_is_changed_so_that_it_cannot_run(site):
    site.deploy(service(replicas=1, name="hog", needs=Resources(1000), constraints=(("node", "a"),)))
    queue(site, database(needs=WHOLE_NODE), batch("small"))
    assert site.holder() is None

    site.ask_for(database("2", constraints=(("gpu", "yes"),)))

    assert site.holder() == "small"


def test_a_lease_is_released_only_once_its_task_has_ended_and_the_unmount_is_confirmed(site):
    queue(site, batch("first"), batch("second"))
    with pytest.raises(Conflict, match="only once its task has ended"):
        site.unmount()

    site.end(site.task_of(), TaskState.SUCCEEDED)
    assert (site.holder(), site.disk().state) == ("first", "releasing")
    assert site.why("second") == ["disk_releasing"]
    assert site.reason("disk_releasing", "disk data", "for a ", job="second")

    site.unmount()
    assert site.holder() == "second"


def test_a_repeated_report_of_an_unmount_does_not_free_the_next_lease(site):
    queue(site, batch("first"), batch("second"))
    old = site.lease()
    site.finish()
    site.end(site.task_of(), TaskState.SUCCEEDED)

    site.do(leases.report_unmount, "a", "data", old.token, None)

    assert site.holder() == "second"


def test_another_node_may_not_act_on_a_lease(site):
    site.ask_for(batch())
    lease = site.lease()
    site.end(site.task_of(), TaskState.SUCCEEDED)

    for command, *arguments in [
        (leases.claim, lease.task),
        (leases.renew, lease.task, False),
        (leases.report_unmount, "data", lease.token, None),
        (provisioning.report_mount, "data", lease.token, "it is broken"),
    ]:
        with pytest.raises(Denied, match="its own leases"):
            site.call(command, "b", *arguments)


def test_a_task_that_the_cluster_has_given_up_may_not_claim_its_disks(site):
    site.ask_for(batch())
    task = site.task_of()
    assert site.call(leases.claim, "a", task.id) == leases.LeaseGrant((site.lease(),), None)

    site.go_down("a")
    with pytest.raises(Conflict, match="given the task up"):
        site.call(leases.claim, "a", task.id)

    site.unmount()
    with pytest.raises(Conflict, match="holds no lease"):
        site.call(leases.claim, "a", task.id)


def test_an_unmount_that_fails_keeps_the_lease_and_shows_the_reason_once(site):
    queue(site, batch("first"), batch("second"))
    site.end(site.task_of(), TaskState.SUCCEEDED)

    for _ in range(3):
        site.unmount(error="it is busy")

    assert (site.holder(), site.disk().reason) == ("first", "it is busy")
    assert site.why("second") == ["disk_unmount_failed"]
    assert site.reason("disk_unmount_failed", "disk data", "on a", "it is busy", job="second")
    assert site.events("warning") == ["data stays leased: it is busy"]
    site.unmount()
    assert site.holder() == "second"


def test_a_job_waits_for_its_disks_node_however_long_and_says_so(site):
    site.ask_for(batch())
    first = site.lease()

    site.go_down("a")
    site.let_terms_run(10**6)
    assert (site.running(), site.lease().token) == ([], first.token)
    assert site.why("job") == ["disk_node_not_ready"]
    assert site.reason("disk_node_not_ready", "disk data", "on a", "down")

    site.come_back("a")
    assert site.running() == []
    site.unmount()
    assert site.task_of().node == "a" and site.lease().token > first.token


@pytest.mark.parametrize("kind", [batch, database])
def test_a_job_removed_while_its_node_is_down_leaves_no_lease_once_the_node_is_back(site, kind):
    site.ask_for(kind(name="job"))
    site.go_down("a")
    site.stop("job")
    site.remove("job")
    assert site.states() == {} and site.disk().reason == "a is down"

    site.come_back("a")
    site.tidy()

    assert (site.lease(), site.disk().state, site.disk().waiting) == (None, "ready", [])


def test_a_shared_disk_is_taken_over_only_when_its_term_is_over(nfs):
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


def test_a_lapse_frees_a_tasks_shared_disk_and_not_its_local_one(nfs):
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


def test_a_service_updates_stop_first_and_its_new_task_waits_for_the_unmount(site):
    site.deploy(database("1"))
    old = site.task_of()

    site.ask_for(database("2"))
    assert [(task.id, task.stop) for task in site.running()] == [(old.id, True)]
    site.end(old)
    assert site.running() == []

    site.unmount()
    site.converge()
    assert site.versions() == ["2"]


def test_a_daemon_that_is_stopped_keeps_its_task_and_its_lease(site):
    site.deploy(database())
    lease = site.lease()

    site.do(heartbeats.stop, "a")
    site.come_back("a")

    assert site.lease() == lease and len(site.serving()) == 1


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

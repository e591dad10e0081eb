"""Making and removing disks, and what a job may say about them."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from statemachine import Conflict, Denied, Invalid, NotFound
from statemachine.client.api.disks import AsyncDisks
from statemachine.client.jobspec import file as job_file
from statemachine.model.cluster import nodes
from statemachine.model.disks import migration, provisioning, views as disk_views
from statemachine.model.disks.provisioning import VolumeReport
from statemachine.model.disks.records import DiskSpec, VolumeState
from statemachine.model.jobs import commands as job_commands, plan
from statemachine.model.jobs.spec import Container, Mount, Schedule, Service
from statemachine.model.jobs.tasks import TaskState
from tests.statemachine.model.disk_world import BLOCK, DIR, SHARED, batch, database
from tests.statemachine.model.world import spec


def test_a_job_waits_until_its_disk_has_been_made_and_says_what_hinders_that(site):
    site.create("new", node="b")
    site.ask_for(batch(on=["new"]))
    assert site.disk("new").state == "provisioning"
    assert site.why("job") == ["disk_not_created"]
    assert site.reason("disk_not_created", "disk new")

    for _ in range(2):
        site.tell(site.volume("new"), error="no space left")
    assert (site.disk("new").state, site.events("warning")) == ("failed", ["new no space left"])
    assert site.reason("disk_not_created", "no space left")

    site.tell(site.volume("new"), is_done=True)
    assert (site.task_of("new").node, site.disk("new").reason) == ("b", None)


def test_another_node_may_not_report_on_a_volume(site):
    site.create("new")

    with pytest.raises(Denied, match="its own volumes"):
        site.call(provisioning.report, "b", VolumeReport(site.volume("new").id, VolumeState.NEW, is_done=True))


def test_a_late_report_that_a_volume_was_made_is_not_taken_for_its_deletion(site):
    site.create("new", node="b")
    before = site.volume("new")
    site.do(provisioning.remove, "new")

    site.tell(before, is_done=True)

    assert ("b", "doomed") in site.copies()


def test_creating_a_disk_again_changes_nothing_and_a_different_one_is_refused(site):
    assert site.create() is False
    with pytest.raises(Conflict, match="another kind"):
        site.create(disk_spec=SHARED)
    with pytest.raises(Conflict, match="is on a"):
        site.create(node="b")


def test_with_no_node_named_a_disk_goes_to_the_nearest_that_can_have_it(site):
    site.run_as_root("c")
    site.call(nodes.cordon, "a", True)
    for name, disk_spec, nearest in ("near", DIR, "c"), ("open", DIR, "a"), ("root", BLOCK, "b"):
        site.call(provisioning.create, name, disk_spec, None, nearest)

    assert [site.disk(name).node for name in ("near", "open", "root")] == ["c", "b", "c"]


@pytest.mark.parametrize(
    ("name", "disk_spec", "node", "cause"),
    [
        ("../up", DIR, "a", "name"),
        ("x", DiskSpec("block", 1), "a", "at least 8 MiB"),
        ("x", DiskSpec("dir", 2**30), "a", "no size"),
        ("x", DiskSpec("dir", path="/mnt"), "a", "no other kind takes one"),
        ("x", DiskSpec("shared"), None, "needs a path"),
        ("x", DiskSpec("shared", path="/mnt/../etc"), None, "absolute path"),
        ("x", DiskSpec("shared", path="/"), None, "absolute path"),
        ("x", SHARED, "a", "on no one node"),
        ("x", DiskSpec("shared", path="/mnt/nfs/within"), None, "two leases would cover one file"),
        ("x", BLOCK, "a", "runs as root"),
        ("x", DIR, "c", "c is down"),
    ],
)
def test_a_disk_that_cannot_be_is_refused_with_the_cause(site, name, disk_spec, node, cause):
    site.make("nfs", SHARED)
    site.go_down("c")

    with pytest.raises((Invalid, Conflict), match=cause):
        site.call(provisioning.create, name, disk_spec, node, "a")


def test_the_disks_of_a_node_and_of_the_cluster_are_bounded_and_listed_in_pages(site, monkeypatch):
    monkeypatch.setattr(migration, "MAX_VOLUMES", 1)
    monkeypatch.setattr(provisioning, "MAX_DISKS", 2)

    with pytest.raises(Conflict, match="a has reached its limit"):
        site.create("second")
    site.create("second", node="b")
    with pytest.raises(Conflict, match="the cluster has reached its limit"):
        site.create("third", node="c")
    assert [disk.name for disk in disk_views.disk_page(site.view, "data")] == ["second"]


def test_a_disk_is_not_removed_while_it_is_leased_or_wanted(site):
    site.ask_for(batch())
    site.end(site.task_of(), TaskState.SUCCEEDED)
    with pytest.raises(Conflict, match="is leased to task"):
        site.call(provisioning.remove, "data")

    site.unmount()
    site.ask_for(batch("nightly", schedule=Schedule("0 3 * * *")))
    with pytest.raises(Conflict, match="job nightly uses disk data"):
        site.call(provisioning.remove, "data")

    site.remove("nightly")
    site.do(provisioning.remove, "data")
    assert site.copies() == [("a", "doomed")]
    with pytest.raises(NotFound, match="no disk called 'data'"):
        site.rerun()


def test_removing_a_shared_disk_asks_no_node_to_delete_anything(site):
    site.make("nfs", SHARED, "b")

    assert site.do(provisioning.remove, "nfs") is None
    assert site.copies() == [("a", "ready")]


def test_a_disk_made_again_under_its_old_name_outlives_the_deletion_of_the_old_one(site):
    old = site.do(provisioning.remove, "data")
    site.make()

    site.tidy()

    assert site.copies() == [("a", "ready")] and site.volume().id != old


def test_only_a_node_that_is_up_can_be_drained_of_its_disks_before_its_removal(site):
    with pytest.raises(Conflict, match="First run `raftctl node drain --move-disks a`"):
        site.remove_node("a")

    site.go_down("a")

    with pytest.raises(Conflict, match=r"It is down\. Bring it back and run `raftctl node drain"):
        site.remove_node("a")


def test_a_node_with_a_disk_is_removed_only_by_force_and_its_job_never_starts_on_an_empty_one(site):
    site.deploy(database())
    with pytest.raises(Conflict, match="only copy of disk data"):
        site.remove_node("a")

    site.remove_node("a", force=True)

    assert (site.disk().state, site.lease(), site.running()) == ("lost", None, [])
    assert site.reason("disk_lost", "disk data", job="db")
    with pytest.raises(Conflict, match="disk rm data"):
        site.create(node="b")
    site.do(provisioning.remove, "data")
    assert site.reason("disk_missing", "data", job="db")
    site.make(node="b")
    assert site.task_of().node == "b"


def test_a_recovery_keeps_the_disks_of_the_survivor_and_of_runners(site):
    site.join("r", role=nodes.RUNNER)
    site.make("theirs", node="b")
    site.make("runners", node="r")

    site.recover()

    assert [site.disk(name).state for name in ("data", "theirs", "runners")] == ["ready", "lost", "ready"]


def test_a_job_says_when_its_disks_are_apart_or_their_node_does_not_suit_it(site):
    site.make("logs", node="b")
    site.ask_for(batch("apart", ["data", "logs"]), batch("elsewhere", constraints=(("node", "c"),)))

    assert site.reason("disks_apart", "data on a", "logs on b", job="apart")
    assert site.reason("disk_node_unsuitable", "on a", job="elsewhere").nodes == {"no_match": 1}


def test_a_plan_puts_one_task_on_the_disks_node_and_warns_if_it_could_never_run_there(site):
    site.make("logs", node="c")
    wanted = batch("fine", ["logs"], slots=3), batch("never", constraints=(("node", "b"),))

    fine, never = plan.preview(site.view, wanted)

    assert (fine.placements, fine.warning, never.placements) == ({"c": 1}, None, {})
    assert "its disks are on a" in never.warning


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (batch(on=["unknown"]), "no disk called 'unknown'"),
        (batch(on=["../up"]), "name"),
        (batch(mode="global"), "cannot be global"),
        (replace(database(), slots=2), "has one replica"),
        (replace(database(), service=Service()), "stop-first"),
        (batch(on=["my-data", "my.data"]), "RAFTCTL_DISK_MY_DATA"),
        (batch(on=[f"d{number}" for number in range(17)]), "may have 16 disks"),
        (spec(container=Container("alpine"), disks=(Mount("data", "relative"),)), "absolute path"),
        (spec(container=Container("alpine"), disks=(Mount("data", "/srv"), Mount("logs", "/srv/logs"))), "within"),
    ],
)
def test_a_job_that_asks_the_impossible_of_a_disk_is_refused(site, job, cause):
    with pytest.raises((Invalid, NotFound), match=cause):
        site.call(job_commands.apply, (job,))


def test_a_job_file_names_its_disks_and_its_service_is_then_stop_first(tmp_path):
    file, head = tmp_path / "db.yaml", "name: db\nkind: service\ncommand: serve\nimage: alpine\n"
    file.write_text(head + "disks: [data, {name: logs, mount: /var/log/}]\n")
    read = job_file.read(file)[0].spec
    assert (read.disks, read.service.update.order) == ((Mount("data"), Mount("logs", "/var/log")), "stop-first")

    file.write_text(head + "disks:\n  - data\n  - {name: logs, mount: log}\n")
    with pytest.raises(Invalid, match=r"(?s)db.yaml.*line 7.*absolute path"):
        job_file.read(file)


def creating(site, name, meanwhile):
    """The client's `create`, whose node has trouble. `meanwhile` comes just after the client has seen that."""

    async def request(_):
        return SimpleNamespace(node=site.node("a"))

    async def call(command, *args):
        return site.do(command, *args)

    async def read(query, *args):
        if site.disk(name).state != "provisioning":
            return query(site.view, *args)
        site.tell(site.volume(name), error="no space left")
        seen = query(site.view, *args)
        meanwhile()
        return seen

    caller = SimpleNamespace(request=request, call=call, read=read, anew=lambda: caller)
    return asyncio.run(AsyncDisks(caller).create(name))


def test_a_create_that_saw_trouble_does_not_remove_a_disk_that_has_been_made_since(site):
    assert creating(site, "new", lambda: site.tell(site.volume("new"), is_done=True))

    assert site.disk("new").state == "ready"


def test_a_create_that_fails_removes_only_a_disk_of_its_own_making(site):
    site.create("theirs")  # After a restore, one like this may hold data.

    for name in "theirs", "mine":
        with pytest.raises(Conflict, match="no space left"):
            creating(site, name, lambda: None)

    assert [disk.name for disk in disk_views.disk_page(site.view, "")] == ["data", "theirs"]

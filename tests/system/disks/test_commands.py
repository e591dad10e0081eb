"""Making, using and removing disks, and what is refused."""

import os
import subprocess

import pytest

import statemachine as sm
from tests.system.disks.rigs import Disk, Journal
from tests.system.faults.host import require_root_and
from tests.system.harness import TIMEOUT, eventually

NOBODY = 65534


def test_a_job_runs_on_its_disks_node_and_finds_what_the_last_one_wrote(manager, runner, client, tmp_path):
    create = "disk", "create", "my-notes", "--node", runner.name
    assert [manager.json(*create)["changed"] for _ in range(2)] == [True, False]
    script = 'echo $RAFTCTL_NODE $RAFTCTL_FENCE_MY_NOTES >> "$RAFTCTL_DISK_MY_NOTES/f"; cat "$RAFTCTL_DISK_MY_NOTES/f"'
    (file := tmp_path / "job.yaml").write_text(f"name: noting\ndisks: [my-notes]\ncommand: |\n  {script}\n")

    manager.run("apply", "-f", file, "--wait")
    first, older, second, newer = manager.run("run", "--disk", "my-notes", "--", "sh", "-c", script).stdout.split()

    assert first == second == runner.name
    assert int(older) < int(newer)
    eventually(lambda: client.disks.inspect("my-notes").state == "ready")
    wanted = {"name": "my-notes", "kind": "dir", "node": runner.name, "state": "ready", "holder": None, "token": None}
    assert any(wanted.items() <= row.items() for row in manager.json("disk", "ls"))


def test_bad_input_is_refused_with_its_cause_and_leaves_nothing(manager, client, tmp_path):
    before = client.disks.list()
    for name, options, cause in [
        ("../escape", {}, "name"),
        ("a/b", {}, "name"),
        ("..", {}, "name"),
        ("bad", {"kind": "block"}, "needs a size"),
        ("bad", {"kind": "block", "size": "1MiB"}, "at least 8 MiB"),
        ("bad", {"kind": "block", "size": "lots"}, "size"),
        ("bad", {"kind": "block", "size": 2**70}, "too large"),
        ("bad", {"kind": "block", "size": 2**59}, "runs as root" if os.geteuid() else "there is room for"),
        ("bad", {"kind": "tape"}, "tape"),
        ("bad", {"size": "1GiB"}, "no size of its own"),
        ("bad", {"node": "nowhere"}, "nowhere"),
        ("bad", {"kind": "shared"}, "needs a path"),
        ("bad", {"kind": "shared", "path": "relative"}, "absolute"),
        ("bad", {"kind": "shared", "path": tmp_path / ".." / "up"}, "absolute"),
        ("bad", {"kind": "shared", "path": tmp_path / "absent"}, f"n1 cannot .* no directory {tmp_path}/absent"),
    ]:
        with pytest.raises(sm.Rejected, match=cause):
            client.disks.create(name, **options)

    assert "name" in manager.run("disk", "create", "../escape", code=2).stderr
    assert "no disk called 'bad'" in manager.run("run", "--disk", "bad", "--", "true", code=1).stderr
    assert [disk.name for disk in client.disks.list()] == [disk.name for disk in before]
    eventually(lambda: not any(path.name.lstrip(".").startswith("bad-") for path in manager.data_dir.glob("disks/*")))


def test_rm_refuses_a_leased_disk_and_deletes_a_free_one(manager, runner, client, new_disk, gate):
    disk = new_disk(runner)
    job = disk.submit(gate.command())
    gate.await_runs()

    assert f"of job {job}, on {runner.name}" in manager.run("disk", "rm", disk.name, code=1).stderr
    assert disk.copies() == [runner.name]

    gate.open()
    disk.await_state("ready")
    manager.run("disk", "rm", disk.name)
    assert disk.copies() == []


def test_rm_leaves_what_is_on_a_shared_path(client, new_disk, tmp_path):
    disk = new_disk(tmp_path / "export")
    disk.run("echo kept > file")

    client.disks.remove(disk.name)

    assert (tmp_path / "export" / "file").read_text() == "kept\n"


def test_waiters_are_served_in_the_order_in_which_they_came(runner, client, new_disk, gate):
    disk = new_disk(runner)
    holder = disk.submit(gate.command())
    gate.await_runs()
    waiters = [disk.submit_writer(times=1) for _ in range(3)]

    assert disk.info.waiting == waiters
    assert f"of job {holder}, on {runner.name}" in " ".join(client.jobs.why(waiters[0]).reasons)
    gate.open()
    client.jobs.wait(waiters[-1], TIMEOUT)
    assert [turn[0].job for turn in Journal(disk.folder).check()] == waiters


@pytest.fixture
def unprivileged():
    """A prefix for a node that is not root. Under root it keeps root's own files, and loses every privilege."""
    if os.geteuid():
        return ()
    require_root_and("unshare")
    prefix = "unshare", "--user", "--map-user=1000", "--map-group=1000"
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    return prefix


def test_a_daemon_that_is_not_root_has_dir_disks_and_refuses_block_ones(cluster, unprivileged):
    node = cluster.add(prefix=unprivileged)

    refusal = node.run("disk", "create", "image", "--kind", "block", "--size", "16MiB", code=1).stderr

    assert "needs a daemon that runs as root" in refusal
    with node.connect() as client:
        disk = Disk(cluster, client, node)
        assert disk.run("mkdir shut; echo ok | tee shut/file; chmod 0 shut") == "ok\n"
        client.disks.remove(disk.name)
    assert disk.copies() == []


@pytest.mark.thorough
def test_a_shared_disk_goes_past_a_node_that_lacks_its_path(cluster, unprivileged, tmp_path):
    require_root_and()
    (export := tmp_path / "export").mkdir(mode=0o700)
    os.chown(export, NOBODY, NOBODY)
    able, lacking = cluster.add("--cpu", "1"), cluster.add_runner(prefix=unprivileged)
    with able.connect() as client:
        disk = Disk(cluster, client, export / "data")
        client.nodes.cordon(able.name)

        job = disk.submit("true")
        assert client.jobs.wait(job, TIMEOUT).state == "failed"
        assert f"{lacking.name} cannot mount disk {disk.name}" in client.jobs.tasks(job)[0].reason
        disk.await_state("ready")
        assert str(export / "data") in disk.info.reason

        client.nodes.uncordon(able.name)
        assert disk.run("echo $RAFTCTL_NODE") == f"{able.name}\n"

        other = Disk(cluster, client, export / "other")
        client.jobs.submit(
            sm.Job(name="ballast", command="sleep 600", resources={"cpu": 1}, constraints={"node": "n1"})
        )
        eventually(lambda: client.jobs.inspect("ballast").running)
        job = other.submit("true")
        eventually(lambda: other.info.reason)
        client.jobs.stop("ballast")
        assert client.jobs.wait(job, TIMEOUT).state == "succeeded"
        assert [task.node for task in client.jobs.tasks(job)] == [lacking.name, able.name]


@pytest.mark.thorough
def test_node_rm_strands_a_disk_only_when_forced_and_its_job_never_starts_on_an_empty_one(cluster):
    manager, runner = cluster.add(), cluster.add_runner()
    with manager.connect() as client:
        disk = Disk(cluster, client, runner)
        job = disk.submit_writer(kind="service")
        Journal(folder := disk.folder).await_turn(1)

        assert f"only copy of disk {disk.name}" in manager.run("node", "rm", runner.name, code=1).stderr
        manager.run("node", "rm", runner.name, "--force")

        eventually(lambda: f"disk {disk.name} was lost with its node" in " ".join(client.jobs.why(job).reasons))
        assert (disk.info.state, disk.info.holder) == ("lost", None)
        eventually(lambda: not runner.is_running)
        assert (folder / "journal").exists()
        client.disks.remove(disk.name)
        assert disk.copies() == [runner.name]
        assert manager.name not in [task.node for task in client.jobs.tasks(job)]


def test_a_restore_names_the_disks_whose_only_copy_is_on_a_former_manager(manager, runner, new_disk, tmp_path):
    theirs, kept = new_disk(manager), new_disk(runner)
    manager.run("snapshot", "save", tmp_path / "backup")

    report = manager.run("snapshot", "restore", tmp_path / "backup", "--name", "new", "-d", tmp_path / "new").stderr

    assert f"disks/{theirs.info.volume} on {manager.name}" in report and kept.name not in report

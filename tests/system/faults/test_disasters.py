"""Carrying on without the old quorum: from a backup, or from the last manager."""

import pytest

import statemachine as sm
from tests.system.faults.checks import assert_agreement, get, no_election, put
from tests.system.harness import eventually


@pytest.mark.thorough
def test_a_restored_backup_serves_admits_managers_and_repeats_no_revision(cluster, tmp_path):
    original, backup = cluster.add(), tmp_path / "backup"
    put(original, "colour", "saved")
    original.run("snapshot", "save", backup)
    unsaved_revision = put(original, "colour", "unsaved")
    original.kill()

    restored = cluster.node()
    restored.run("snapshot", "restore", backup, "--name", restored.name)
    restored.start("--listen", restored.listen)
    cluster.nodes[:] = [restored]
    joiner = cluster.add()

    assert get(joiner, "colour") == b"saved"
    assert put(joiner, "colour", "restored") > unsaved_revision
    assert_agreement(restored, joiner)


@pytest.mark.thorough
@pytest.mark.parametrize("with_code", [True, False])
def test_a_manager_from_before_a_restore_is_told_that_it_cannot_join_as_it_is(cluster, tmp_path, with_code):
    original, restored = cluster.add(), cluster.node()
    original.run("snapshot", "save", tmp_path / "backup")
    original.stop()
    restored.run("snapshot", "restore", tmp_path / "backup")
    restored.start("--listen", restored.listen)
    code = ["--code", restored.json("invite")["code"]] * with_code

    assert "delete the directory" in original.run("join", restored.address, *code, code=1).stderr
    assert "is not running" in original.run("stop").stderr


@pytest.mark.thorough
def test_credentials_outlast_a_restore_once_they_name_the_new_address(cluster, tmp_path):
    original, restored, path = cluster.add(), cluster.node(), tmp_path / "billing.json"
    original.run("user", "add", "billing", "--role", "writer", "--output", path)
    original.run("snapshot", "save", tmp_path / "backup")
    original.kill()
    restored.run("snapshot", "restore", tmp_path / "backup")
    restored.start("--listen", restored.listen)

    path.write_text(path.read_text().replace(original.address, restored.address))

    with sm.connect(credentials=path) as client:
        client.kv.put("colour", "restored")
    assert get(restored, "colour") == b"restored"


@pytest.mark.thorough
def test_a_recovered_survivor_serves_and_the_old_managers_cannot_disturb_it(cluster):
    cluster.form(3)
    survivor = cluster.followers()[0]
    lost = [node for node in cluster.nodes if node is not survivor]
    put(survivor, "colour", "shared")
    assert get(survivor, "colour") == b"shared"

    assert "Run `raftctl stop` first" in survivor.run("recover", code=1).stderr

    survivor.stop()
    unseen_revision = put(lost[0], "colour", "unseen")
    for node in lost:
        node.kill()

    report = survivor.run("recover").stderr
    assert "may be lost" in report
    assert f"No longer in the cluster: {lost[0].name}, {lost[1].name}" in report
    assert "`raftctl stop --kill-tasks` on each" in report

    cluster.nodes[:] = [survivor]
    survivor.start()
    assert get(survivor, "colour") == b"shared"
    assert put(survivor, "colour", "recovered") > unseen_revision

    with no_election(cluster):
        cluster.start(*lost)
        put(lost[0], "colour", "from the old cluster")
        eventually(lambda: all("incarnation" in node.log() for node in lost))

    assert get(survivor, "colour") == b"recovered"
    assert_agreement(survivor)

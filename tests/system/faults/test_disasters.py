"""Carrying on without the old quorum: from a backup, or from the last manager."""

import pytest

from tests.system.faults.checks import assert_agreement, get, no_election, put
from tests.system.harness import eventually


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

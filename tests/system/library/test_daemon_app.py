"""`--app` loads a user's app into the daemon."""

import pytest

from tests.statemachine.kernel.bank import deposit
from tests.system.library.rigs import ROOT

BANK = "tests.statemachine.kernel.bank"


@pytest.mark.thorough
def test_an_app_is_remembered_and_its_state_is_restored_from_a_backup(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    node, heir = cluster.add("--app", f"{BANK}:app"), cluster.node()
    with node.connect() as client:
        assert client.call(deposit, "ada", 5) == 5
        node.stop()
        monkeypatch.chdir(tmp_path)
        node.start()
        assert client.call(deposit, "ada", 1) == 6
        client.save_snapshot(tmp_path / "backup")

    monkeypatch.chdir(ROOT)
    heir.run("snapshot", "restore", tmp_path / "backup", "--app", f"{BANK}:app")
    heir.start("--listen", heir.listen)

    with heir.connect() as client:
        assert client.call(deposit, "ada", 1) == 7


@pytest.mark.thorough
def test_a_manager_needs_the_app_to_join_and_a_runner_does_not(cluster, monkeypatch):
    monkeypatch.chdir(ROOT)
    first, second = cluster.add("--app", f"{BANK}:app"), cluster.node()
    invite = first.json("invite")

    refused = second.run("join", invite["peer"], "--code", invite["code"], "--listen", second.listen, code=1)

    assert "--app" in refused.stderr
    assert second.join(first, "--app", f"{BANK}:app")["ready"]
    assert cluster.node().join(first, role="runner")["ready"]


@pytest.mark.parametrize(
    ("source", "message"),
    [("bank", "is not MODULE:NAME"), ("nowhere:app", "cannot load"), ("json:loads", "is not a statemachine.App")],
)
def test_a_bad_app_is_named_and_founds_nothing(cluster, source, message):
    node = cluster.node()

    assert message in node.run("bootstrap", "--listen", node.listen, "--app", source, code=2).stderr
    assert not (node.data_dir / "raft").exists()

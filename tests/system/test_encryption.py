"""Encryption at rest, on real daemons: what a stolen data directory or backup gives away, and the life of a key."""

import secrets
import shutil

import pytest

import statemachine as sm
from tests.errors import raises_code
from tests.fuzzing import flipped
from tests.system.harness import TIMEOUT, eventually
from tests.system.stored_bytes import files_holding, new_key

pytestmark = pytest.mark.thorough


@pytest.fixture
def key(tmp_path):
    return new_key(tmp_path / "node.key")


@pytest.fixture
def value():
    return secrets.token_hex(20)


def take_snapshot(client, *nodes):
    """Overwrite a secret, and wait for the snapshots that this brings about."""
    before = [node.log().count("erased old entries") for node in nodes]
    client.secrets.put("trigger", secrets.token_hex())
    client.secrets.put("trigger", secrets.token_hex())
    eventually(lambda: all(n.log().count("erased old entries") > seen for n, seen in zip(nodes, before, strict=True)))


def put(node, value):
    with node.connect() as client:
        client.kv.put("key", value.encode())


def get(node):
    with node.connect() as client:
        return client.kv.get("key").value.decode()


def contents(node):
    """Every file but the two that record why a start failed."""
    paths = (path for path in node.data_dir.rglob("*") if path.name not in ("daemon.log", "last-error"))
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.mark.parametrize("has_key", [True, False], ids=["with a key", "without one, the search finds them"])
def test_with_a_key_a_managers_directory_and_backup_hold_no_secret_or_value(cluster, tmp_path, key, has_key):
    node = cluster.add(*("--encryption-key", key) * has_key)
    in_snapshot, in_log = ([secrets.token_hex(20) for _ in range(3)] for _ in range(2))

    def store(name, secret, value, password):
        client.secrets.put(name, secret)
        client.kv.put(name, value.encode() * 300)
        client.registry.login(f"{name}.example", username="ann", password=password)

    with node.connect() as client:
        store("first", *in_snapshot)
        take_snapshot(client, node)
        store("second", *in_log)
        client.jobs.submit(
            sm.Job(name="user", command='[ "${#A}${#B}" = 4040 ]', secrets={"A": "first", "B": "second"})
        )
        assert client.jobs.wait("user", TIMEOUT).state == "succeeded"
    saved = node.json("snapshot", "save", tmp_path / "backup")
    node.kill()

    assert saved["encryption"] == ("key" if has_key else None)
    for root in (node.data_dir, tmp_path / "backup"):
        assert [bool(files_holding(root, each)) for each in in_snapshot + in_log] == [not has_key] * 6
    for root in (node.data_dir / "raft", tmp_path / "backup"):
        assert bool(files_holding(root, "-----BEGIN PRIVATE KEY-----")) != has_key
    assert files_holding(node.data_dir, key.read_text().strip()) == []


def test_a_missing_or_wrong_key_is_named_and_changes_nothing(cluster, tmp_path, key, value):
    node, wrong = cluster.add("--encryption-key", key), new_key(tmp_path / "wrong.key")
    put(node, value)
    node.kill()
    before, moved = contents(node), key.rename(tmp_path / "moved.key")

    for command in ("start", "recover"):
        node.fails("encryption_key_missing", command, naming=[key], exit_code=2)
        node.fails("encryption_key_wrong", command, "--encryption-key", wrong, naming=[wrong], exit_code=2)
    assert f"cannot read the encryption key in {key}" in node.run("status", code=None).stdout

    assert contents(node) == before
    node.run("recover", "--hold", "0s", "--encryption-key", moved)
    node.start()
    assert get(node) == value
    assert files_holding(node.data_dir, value) == []


def test_a_bad_key_leaves_no_node_and_uses_up_no_join_code(cluster, key):
    first, second = cluster.add(), cluster.node()
    with first.connect() as client:
        invite = client.nodes.invite()
    join = "join", invite.peer, "--listen", second.listen, "--encryption-key", key, "--code", invite.code
    key.write_text("hunter2\n")

    second.fails("bad_encryption_key", *join, exit_code=2)
    second.fails("bad_encryption_key", "bootstrap", "--listen", second.listen, "--encryption-key", "", exit_code=2)

    assert not second.data_dir.exists()
    new_key(key)
    second.run(*join)


def test_a_key_is_turned_on_changed_and_removed_on_an_existing_node(cluster, tmp_path, key, value):
    node, second = cluster.add(), new_key(tmp_path / "second.key")
    with node.connect() as client:
        client.secrets.put("secret", value)
        take_snapshot(client, node)
    put(node, value)
    node.fails("node_running", "start", "--encryption-key", key)
    node.kill()
    assert len(files_holding(node.data_dir, value)) >= 2

    node.start("--encryption-key", key)
    assert (get(node), files_holding(node.data_dir, value)) == (value, [])
    assert not node.start("--encryption-key", key)["changed"]

    node.restart("--encryption-key", second, "--old-encryption-key", key)
    node.stop()
    node.fails("encryption_key_wrong", "start", "--encryption-key", key, exit_code=2)
    key.unlink()
    node.start()
    assert (get(node), files_holding(node.data_dir, value)) == (value, [])
    assert str(second) in node.check("encryption").detail

    node.restart("--decrypt")
    second.unlink()
    node.restart()
    assert get(node) == value
    assert files_holding(node.data_dir, value)


def test_a_systemd_credential_is_found_wherever_the_next_start_has_it(cluster, tmp_path, value):
    node, first = cluster.node(), tmp_path / "credentials"
    first.mkdir()
    new_key(first / "raftctl.key").chmod(0o440)
    node.env["CREDENTIALS_DIRECTORY"] = str(first)
    node.env["RAFTCTL_ENCRYPTION_KEY_FILE"] = str(first / "raftctl.key")
    node.bootstrap()
    del node.env["RAFTCTL_ENCRYPTION_KEY_FILE"]
    put(node, value)
    node.stop()
    second = first.rename(tmp_path / "elsewhere")

    del node.env["CREDENTIALS_DIRECTORY"]
    node.fails("encryption_key_missing", "start", naming=["systemd credential"], exit_code=2)
    node.env["CREDENTIALS_DIRECTORY"] = str(second)
    node.start()

    assert get(node) == value


def test_snapshots_flow_between_managers_with_different_keys_and_a_promoted_runner_uses_its_own(
    cluster, tmp_path, key, value
):
    first = cluster.add("--encryption-key", key)
    with first.connect() as client:
        client.kv.put("large", secrets.token_bytes(2**20))  # The snapshot then takes more than one chunk.
        put(first, value)
        take_snapshot(client, first)
        plain = cluster.add()
        client.transfer_leadership(plain.name)
        second = cluster.add("--encryption-key", new_key(tmp_path / "second.key"))
        promoted = cluster.add_runner("--encryption-key", new_key(tmp_path / "third.key"))
        promoted.restart()
        client.nodes.promote(promoted.name)
        eventually(lambda: any(promoted.data_dir.glob("raft/snapshot-*")) and promoted.is_healthy())
        first.await_links()

        assert len(set(client.check().digests.values())) == 1
    assert [bool(files_holding(n.data_dir, value)) for n in (first, plain, second, promoted)] == [0, 1, 0, 0]
    promoted.restart()
    assert get(promoted) == value


def test_a_leader_replaces_its_damaged_snapshot_when_a_follower_needs_it(cluster, key, value):
    leader = cluster.add("--encryption-key", key)
    put(leader, value)
    (snapshot,) = leader.data_dir.glob("raft/snapshot-*")
    snapshot.write_bytes(flipped(snapshot.read_bytes(), 200))

    assert get(cluster.add()) == value
    assert "snapshot is damaged" in leader.log()


def test_a_backup_opens_only_with_its_passphrase_or_else_its_nodes_key(cluster, tmp_path, key, value):
    node, heir = cluster.add("--encryption-key", key), cluster.node()
    by_key, by_passphrase, by_python = (tmp_path / name for name in ("key.backup", "phrase.backup", "python.backup"))
    passphrase, wrong = tmp_path / "passphrase", new_key(tmp_path / "wrong")
    passphrase.write_text("correct horse\n")
    put(node, value)
    node.run("snapshot", "save", by_key)
    node.run("snapshot", "save", by_passphrase, "--passphrase-file", passphrase)
    with node.connect() as client:
        assert client.save_snapshot(by_python, passphrase="correct horse") == by_python.stat().st_size
    node.stop()
    assert [files_holding(path, value) for path in (by_key, by_passphrase, by_python)] == [[], [], []]

    restore = "snapshot", "restore", "--hold", "0s"
    heir.fails("encryption_key_missing", *restore, by_key, exit_code=2)
    heir.fails("encryption_key_wrong", *restore, by_key, "--encryption-key", wrong, exit_code=2)
    heir.fails("passphrase_missing", *restore, by_passphrase, "--encryption-key", key, exit_code=2)
    heir.fails("passphrase_wrong", *restore, by_passphrase, "--passphrase-file", wrong, exit_code=2)
    (tmp_path / "cut").write_bytes(by_key.read_bytes()[:-1])
    heir.fails("invalid", *restore, tmp_path / "cut", "--encryption-key", key, exit_code=2)
    assert not heir.data_dir.exists()

    for is_encrypted, *arguments in (
        (True, by_key, "--encryption-key", key),
        (True, by_passphrase, "--passphrase-file", passphrase, "--encryption-key", wrong),
        (False, by_python, "--passphrase-file", passphrase),
    ):
        heir.run(*restore, *arguments)
        assert bool(files_holding(heir.data_dir, value)) != is_encrypted
        heir.start("--listen", heir.listen)
        assert get(heir) == value
        heir.stop()
        shutil.rmtree(heir.data_dir)


def test_an_embedded_replica_remembers_its_key(tmp_path, key, value):
    path, second = tmp_path / "replica", new_key(tmp_path / "second.key")
    with sm.Replica.bootstrap(path, listen="127.0.0.1:0", encryption_key=key) as replica:
        replica.kv.put("key", value.encode())
    with raises_code("encryption_key_wrong"):
        sm.Replica.open(path, encryption_key=second)

    for options in ({}, {"encryption_key": second, "old_encryption_key": key}, {"decrypt": True}):
        assert files_holding(path, value) == []
        with sm.Replica.open(path, **options) as replica:
            assert replica.kv.get("key").value == value.encode()
    assert files_holding(path, value)


@pytest.mark.parametrize("change", [new_key, lambda path: path.unlink()], ids=["replaced", "deleted"])
def test_a_running_node_notices_that_its_key_is_no_longer_in_the_file(cluster, tmp_path, key, change):
    node, saved = cluster.add("--encryption-key", key), key.read_bytes()
    (passphrase := tmp_path / "passphrase").write_text("correct horse")

    change(key)

    assert not node.check("encryption").ok
    node.fails("encryption_key_missing", "snapshot", "save", tmp_path / "backup", exit_code=2)
    node.run("snapshot", "save", tmp_path / "backup", "--passphrase-file", passphrase)
    key.write_bytes(saved)
    assert node.check("encryption").ok

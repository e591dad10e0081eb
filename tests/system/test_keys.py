"""Expiry, history, exports and imports, with real daemons and the command line."""

import base64
import json
import os
import secrets

import pytest

import statemachine as sm
from tests.system.harness import eventually


@pytest.fixture
def prefix():
    return f"{secrets.token_hex(4)}/"


def test_a_key_expires_and_its_past_can_be_read(node, prefix):
    revision = node.json("kv", "put", "--ttl", "1s", f"{prefix}k", "old")["revision"]

    eventually(lambda: node.run("kv", "get", f"{prefix}k", code=None).returncode)

    assert node.run("kv", "get", "--revision", revision, f"{prefix}k").stdout == "old"


def test_an_export_round_trips_binary_keys_values_and_ttls_but_no_sessions_key(node, prefix, tmp_path):
    odd = prefix + os.fsdecode(b"\xff\n")
    wanted = {
        odd: bytes(range(256)),
        f"{prefix}text": "é\u2028\r\n\0".encode(),
        f"{prefix}empty": b"",
        f"{prefix}ttl": b"t",
    }
    with node.connect() as client, client.session() as session:
        client.kv.transact(wanted)
        client.kv.put(f"{prefix}ttl", "t", ttl=3600)
        client.kv.put(f"{prefix}alive", "", session=session)
        (saved := tmp_path / "keys.jsonl").write_bytes(node.run("kv", "export", prefix, text=False).stdout)
        assert base64.b64decode(node.json("kv", "get", odd)["key_base64"]) == os.fsencode(odd)
        assert node.json("kv", "rm", "--prefix", prefix)["deleted"] == 5

        assert node.json("kv", "import", saved) == {"imported": 4}

        assert {entry.key: entry.value for entry in client.kv.list(prefix)} == wanted
        assert client.kv.export_to(saved, prefix) == 4
    ttls = [json.loads(line).get("ttl") for line in saved.read_bytes().splitlines()]
    assert [3500 < ttl <= 3600 for ttl in ttls if ttl] == [True]


def test_a_bad_file_changes_nothing_and_names_its_line(node, prefix):
    lines = [json.dumps({"key": f"{prefix}{number}", "value": ""}) for number in range(2000)]

    node.fails("bad_export", "kv", "import", "-", input="\n".join([*lines, "oops"]), naming=["line 2001"], exit_code=2)

    assert node.json("kv", "ls", prefix) == []
    node.run("kv", "rm", "--prefix", "", code=2)


@pytest.mark.thorough
def test_history_survives_a_restart_from_a_snapshot_and_is_not_in_a_backup(cluster, tmp_path):
    node = cluster.add()
    with node.connect() as client:
        then = client.kv.put("k", "old")
        client.kv.put("k", "new")
        before = {path.name for path in (node.data_dir / "raft").glob("snapshot-*")}
        for _ in range(40):
            client.kv.put("large", os.urandom(2**20))
        eventually(lambda: {path.name for path in (node.data_dir / "raft").glob("snapshot-*[0-9]")} - before)
        client.save_snapshot(tmp_path / "backup")
    node.kill()
    node.start()

    with node.connect() as client:
        assert client.kv.get("k", revision=then).value == b"old"
        assert next(client.kv.watch("k", after_revision=then)).value == b"new"
        client.config.set("history", "1MiB")
        with pytest.raises(sm.FellBehind):
            client.kv.get("k", revision=then)
    assert (tmp_path / "backup").stat().st_size < 2 * 2**20

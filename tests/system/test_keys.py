"""Expiry, history, exports and imports, with real daemons and the command line."""

import base64
import json
import os
import secrets

import pytest

import statemachine as sm
from statemachine.model.kv.keys import MAX_KEY
from statemachine.model.kv.store import MAX_VALUE
from tests.system.harness import TIMEOUT, eventually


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


@pytest.mark.thorough
def test_the_largest_values_pass_through_every_way_of_writing_and_reading(cluster, tmp_path):
    node = cluster.form(2).followers()[0].as_user("writer")
    names = [str(number).ljust(MAX_KEY, "k") for number in range(5)]
    old, new = os.urandom(MAX_VALUE), os.urandom(MAX_VALUE)
    with node.connect(timeout=TIMEOUT) as client:
        client.kv.put("+ almost a page", bytes(2**20 - 100))
        client.kv.transact(dict.fromkeys(names, old))
        then = client.kv.revision()
        with client.kv.watch(after_revision=then, previous=True) as live:
            node.run("kv", "put", names[0], "-", input=new, text=False)
            client.kv.put(names[1], new, ttl=3600)
            client.kv.transact(dict.fromkeys(names[2:], new), if_values={names[2]: old})
            with client.kv.watch(after_revision=then, previous=True) as late:
                changes = [watch.next(timeout=TIMEOUT) for watch in (live, late) for _ in names]
        assert [each.key for each in changes if (each.previous, each.value) == (old, new)] == names * 2
        assert [entry.value == old for entry in client.kv.list(revision=then)[1:]] == [True] * 5
        with pytest.raises(sm.Conflict) as refused:
            client.kv.transact({}, if_revisions=dict.fromkeys(names, 1))
        assert [entry.value == new for entry in refused.value.current.values()] == [True] * 5

        client.kv.export_to(tmp_path / "keys.jsonl")
        client.kv.delete_prefix("")
        assert client.kv.import_from(tmp_path / "keys.jsonl") == 6
    cluster.nodes[0].restart()
    cluster.add()
    assert [node.run("kv", "get", name, text=False).stdout == new for name in names] == [True] * 5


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

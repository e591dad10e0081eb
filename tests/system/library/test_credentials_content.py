"""Credentials that are given as their JSON, in a variable or as a mapping, and not as a file."""

import json
import subprocess
from pathlib import Path

import pytest

import statemachine as sm
from tests.system.harness import RAFTCTL, TIMEOUT
from tests.system.library.rigs import add_user


def with_variable(node, content, *args):
    env = node.env | {"RAFTCTL_CREDENTIALS": content}
    return subprocess.run([RAFTCTL, *args], env=env, capture_output=True, text=True, timeout=TIMEOUT)


def key_in(content):
    return json.loads(content)["key"].splitlines()[1]


def test_credentials_come_from_a_mapping_or_from_the_variable(node, client, key, tmp_path, monkeypatch):
    content = add_user(client, "writer", tmp_path)[1].read_text()
    with sm.connect(credentials=json.loads(content)) as user:
        user.kv.put(key, "10")

    assert with_variable(node, content, "kv", "get", key).stdout == "10"
    monkeypatch.setenv("RAFTCTL_CREDENTIALS", "\n " + content)
    with sm.connect() as user:
        assert user.kv.get(key).value == b"10"
    with pytest.raises(sm.Invalid):
        sm.connect(credentials={})  # It must not fall back to another identity.


def test_damaged_content_is_refused_without_being_repeated(client, tmp_path, monkeypatch):
    content = add_user(client, "reader", tmp_path)[1].read_text()
    good = json.loads(content)
    wrong = [{"format": 9}, {"managers": good["key"]}, {"managers": [good["key"]]}, {"certificate": good["key"]}]
    for damaged in [content[:-20], content.replace('"', "'"), *(json.dumps(good | each) for each in wrong)]:
        monkeypatch.setenv("RAFTCTL_CREDENTIALS", damaged)

        with pytest.raises(sm.Invalid, match="RAFTCTL_CREDENTIALS") as refusal:
            sm.connect()

        assert key_in(content) not in str(refusal.value)


@pytest.mark.thorough
def test_content_follows_a_rotation_in_memory_and_reaches_no_daemon_or_task(cluster, tmp_path, caplog):
    node = cluster.form(1).nodes[0]
    with node.connect() as owner:
        content = add_user(owner, "admin", tmp_path)[1].read_text()
    node.env = node.env | {"RAFTCTL_CREDENTIALS": content}
    node.restart()

    assert key_in(content) not in Path(f"/proc/{node.pid}/environ").read_text()
    task = with_variable(node, content, "run", "--", "env")
    assert "PATH=" in task.stdout
    assert key_in(content) not in task.stdout

    with sm.connect(credentials=json.loads(content)) as running:
        running.kv.put("key", "value")
        node.run("ca", "rotate")
        node.restart()
        assert running.kv.get("key").value == b"value"
    assert "only in memory" in caplog.text
    started_later = with_variable(node, content, "kv", "get", "key")
    assert (started_later.stdout, started_later.stderr) == ("value", "")
    refusal = with_variable(node, content, "ca", "trust", node.json("ca", "status")["fingerprint"])
    assert refusal.returncode == 2
    assert "RAFTCTL_CREDENTIALS" in refusal.stderr
    assert key_in(content) not in refusal.stderr + caplog.text

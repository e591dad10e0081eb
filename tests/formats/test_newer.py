"""A format that is newer than this code is refused with advice, and left as it is."""

import contextlib
import json
import shutil
import sqlite3
import subprocess
from unittest import mock

import pytest

from statemachine.raft.storage import snapshot_file
from tests.formats.releases import BACKUP, CREDENTIALS, RELEASES, unpack
from tests.system.harness import RAFTCTL

NEWER = 999


def make_newer(path):
    """Returns its content."""
    if path.suffix == ".json":
        path.write_text(json.dumps({"format": NEWER, "all else": "may have changed"}))
    elif path.suffix == ".db":
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute(f"PRAGMA user_version = {NEWER}")
    else:
        with mock.patch.object(snapshot_file, "FORMAT", NEWER):
            writer = snapshot_file.SnapshotEncoder()
        path.write_bytes(writer.pack([b"what it holds may have changed"]) + writer.end())
    return path.read_bytes()


def assert_refused(done, path, content):
    assert done.returncode in (1, 2)
    assert all(words in done.stderr for words in (path.name, f"format {NEWER}", "Upgrade raftctl")), done.stderr
    assert "damaged" not in done.stderr
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    "name",
    [
        "node.json",
        "options.json",
        "app.json",
        "peers.json",
        "layout.json",
        "tasks.db",
        "raft/log.db",
        "raft/snapshot-*",
    ],
)
def test_a_node_does_not_start_on_a_newer_file(cluster, name):
    manager, _ = unpack(RELEASES[-1], cluster)
    content = make_newer(path := next(manager.data_dir.glob(name)))

    assert_refused(manager.run("start", "--listen", manager.listen, code=None), path, content)


def test_a_newer_node_file_leaves_the_whole_directory_untouched(cluster):
    manager, _ = unpack(RELEASES[-1], cluster)
    make_newer(manager.data_dir / "node.json")
    before = {path: path.read_bytes() for path in manager.data_dir.rglob("*") if path.is_file()}

    for command in ("start", "bootstrap", "recover", "stop --kill-tasks"):
        assert "Upgrade raftctl" in manager.run(*command.split(), code=1).stderr

    assert {path: path.read_bytes() for path in manager.data_dir.rglob("*") if path.is_file()} == before


def test_a_newer_backup_is_not_restored(cluster, tmp_path):
    heir = cluster.node()
    content = make_newer(path := shutil.copyfile(RELEASES[-1] / BACKUP, tmp_path / BACKUP))

    assert_refused(heir.run("snapshot", "restore", path, code=None), path, content)
    assert not heir.data_dir.exists()


def test_newer_credentials_are_not_used(cluster, tmp_path):
    content = make_newer(path := tmp_path / CREDENTIALS)

    done = subprocess.run([RAFTCTL, "--credentials", path, "status"], env=cluster.env, capture_output=True, text=True)

    assert_refused(done, path, content)

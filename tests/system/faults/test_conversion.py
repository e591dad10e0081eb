"""A manager that is killed, or loses power, at each step of encrypting its log, changing its key or decrypting it."""

import contextlib
import itertools
import secrets
import shutil

import pytest

from statemachine.node.directory import DataDirectory
from statemachine.node.encryption import EncryptionOptions, NodeEncryption
from statemachine.raft.storage.disk import DiskStorage
from tests.statemachine.raft.storage.test_disk import saved_in
from tests.system.faults.disks import LoopDisk, SmallDisk
from tests.system.faults.steps import is_killed_at
from tests.system.stored_bytes import files_holding, new_key

pytestmark = pytest.mark.thorough


def convert(path, options):
    encryption = NodeEncryption(DataDirectory(path), options)
    encryption.apply()
    return encryption.key


def stored(path, key):
    with contextlib.closing(DiskStorage(path / "raft", key)) as storage:
        head, entries = saved_in(storage)
        return head, entries, storage.load_digests(), storage.read_snapshot(head.snapshot.index, 0, 2**24)


@pytest.mark.parametrize(
    ("change", "fault"), [("encrypt", "kill"), ("encrypt", "power"), ("rekey", "power"), ("decrypt", "power")]
)
def test_a_crash_at_any_step_of_a_conversion_loses_nothing_and_a_plain_start_finishes_it(
    cluster, request, tmp_path, change, fault
):
    disk = request.getfixturevalue("mount")(LoopDisk) if fault == "power" else None
    old, new, value = new_key(tmp_path / "old"), new_key(tmp_path / "new"), secrets.token_hex(20)
    options = {
        "encrypt": EncryptionOptions(new),
        "rekey": EncryptionOptions(new, old),
        "decrypt": EncryptionOptions(decrypt=True),
    }[change]
    node = cluster.add(*(() if change == "encrypt" else ("--encryption-key", old)))
    with node.connect() as client:
        client.kv.put("key", value.encode())
    node.kill()
    (node.data_dir / "raftctl.sock").unlink()
    path = shutil.copytree(node.data_dir, (disk.path if disk else tmp_path) / "copy")
    expected = stored(path, convert(path, EncryptionOptions()))

    for step in itertools.count():
        shutil.rmtree(path)
        shutil.copytree(node.data_dir, path)
        if disk:
            disk.restore_power()  # Unmounting syncs the copy.
        was_killed = is_killed_at(step, convert, path, options)
        if disk:
            disk.cut_power()
            disk.restore_power()
        has_begun = any(path.glob("raft.*")) or not was_killed

        key = convert(path, EncryptionOptions() if has_begun else options)

        assert (key and key.source) == (None if change == "decrypt" else str(new)), step
        assert bool(files_holding(path, value)) == (change == "decrypt"), step
        assert stored(path, key) == expected, step
        assert list(path.glob("raft.*")) == []
        if not was_killed:
            break

    assert step > 15


def test_a_conversion_that_fills_the_disk_loses_nothing_and_is_tried_again(cluster, mount, tmp_path):
    disk, key = mount(SmallDisk), new_key(tmp_path / "key")
    node, value = cluster.add(data_dir=disk.path / "node"), secrets.token_bytes(2**20)
    with node.connect() as client:
        client.kv.put("key", value)
    node.stop()
    (disk.path / "room").write_bytes(bytes(2**19))
    disk.fill()
    (disk.path / "room").unlink()

    node.fails("disk_full", "start", "--encryption-key", key)

    assert list(node.data_dir.glob("raft.*")) == []
    disk.free()
    node.start()
    assert node.check("encryption").ok
    with node.connect() as client:
        assert client.kv.get("key").value == value

"""The runner's stored and sent formats are pinned here for later releases to read, and later formats are refused."""

import asyncio
import json
from types import SimpleNamespace

import msgspec
import pytest
import zstandard

from raftctl.runner import orphans
from raftctl.runner.disks import transfer, trees
from raftctl.runner.disks.volumes import Volumes
from raftctl.runner.drivers.containers.gc import ContainerGc
from raftctl.runner.supervisor import protocol
from raftctl.runner.task import final_report
from raftctl.runner.task_directory import TaskDirectory
from statemachine.kernel.errors import StorageError
from statemachine.model.disks.records import DiskSpec, Source, Volume
from statemachine.model.jobs.tasks import Report, TaskState
from statemachine.protocol.requests.cluster import VolumePage
from tests.errors import raises_code
from tests.system.processes import is_alive

LAUNCH_1 = """{
    "task": "t1", "command": ["serve"], "env": {"A": "b"}, "timeout": 60.0, "stop_signal": "INT", "grace": 5.0,
    "sidecars": {"helper": ["help"]}, "user": {"uid": 1, "gid": 2, "groups": [3]},
    "cgroups": ["/c/raftctl-t1"], "oom_counter": "/c/raftctl-t1/memory.events", "memory_limit": 1048576,
    "unenforced": ["cpu"], "outputs": ["*.jpg"], "ports": ["RAFTCTL_PORT_HTTP"],
    "serving": {
        "ports": ["http"], "host": "192.0.2.1", "local_host": "127.0.0.1", "start_patience": 120.0,
        "health": {
            "port": "http", "path": "/", "command": ["check"],
            "interval": 2.0, "timeout": 3.0, "failures": 4, "restart_after": 5.0
        }
    },
    "volumes": ["books-1.dir"], "fence": {"until": 9.0, "warning": 3.5, "last_moment": 0.5},
    "container": {
        "runc": "/runc", "config": {"hostname": "t1"},
        "rootfs": [{"Type": "bind", "Source": "/s", "Options": ["rw"]}],
        "namespace": "/n", "ip": "10.210.0.2", "cgroup": "raftctl-t1", "user": "0", "handed_over": ["/d"],
        "targets": [8000], "is_forwarded": true, "notes": []
    },
    "output_limit": 67108864, "secret": "secret", "boot": "boot", "version": 1
}"""
CLAIM_1 = (
    b'{"version": 1, "pid": 41, "ports": [20000]}'.ljust(512)
    + b'{"pid": 42, "exit_code": 7, "started_at": 1.5, "ended_at": 2.5, "ending": null, "error": null, '
    b'"oom_kills": 0}'.ljust(1536)
    + b'{"sizes": {"stdout": 3, "stderr": 0}, "left_behind": 0, "restarts": {}}'.ljust(2048)
)
PARTS_1 = [
    [0, b"", "folder", 0o755, None, None, 0, 0, b"", {}],
    [0, b"file", "file", 0o600, None, None, 5, 3, b"", {}],
    [1, 0, b"abc"],
]
DIGEST_1 = (
    "dd82c5851b65dedcee1436c35ba21f6c1bf615c8b16e1d84dff4fc3c2a5f2ef1"
    "3cb9ad34fa2e3c3201921f0794cc1246d961cb239cf156de1c9093b986bc1f0f"
)


def contents(top):
    return {path: path.read_bytes() for path in top.rglob("*") if path.is_file()}


def receive(volumes, format_):
    """Fill a volume from a node that sends one page of this format."""

    async def request(_):
        return VolumePage(bytes([format_]) + zstandard.compress(msgspec.msgpack.encode(PARTS_1)), 3, 3, DIGEST_1)

    caller = SimpleNamespace(options=lambda **_: SimpleNamespace(request=request))
    volume, source = Volume("v.dir", "v", "here", DiskSpec("dir")), Source("there", "w.dir")
    asyncio.run(transfer.receive(caller, volumes, volume, source, lambda *_: asyncio.sleep(0)))


def test_the_first_version_of_a_tasks_directory_is_read_whole(tmp_path):
    (directory := TaskDirectory(tmp_path / "t1")).path.mkdir()
    (directory.path / "launch").write_text(LAUNCH_1)
    (directory.path / "claim").write_bytes(CLAIM_1)

    directory.require_known()

    read, stored = json.loads(msgspec.json.encode(directory.launch())), json.loads(LAUNCH_1)
    assert read.pop("container").items() >= stored.pop("container").items()
    assert read.items() >= stored.items()
    assert (directory.supervisor().pid, directory.supervisor().ports) == (41, [20000])
    notes = ("its node could not enforce its limits of cpu",)
    assert final_report(directory, None) == Report("t1", TaskState.FAILED, 42, 7, "exit code 7", 1.5, 2.5, notes)


def test_the_first_version_of_a_supervisor_is_told_things_in_its_own_words():
    assert (protocol.STOP, protocol.UNTIL) == (b"stop", b"until ")


async def test_a_later_releases_task_is_not_killed_from_the_command_line(host, tmp_path):
    payload = await host.abandon(["sleep", "600"])
    (launch := host.directory.path / "launch").write_text(json.dumps(json.loads(launch.read_text()) | {"version": 2}))

    with raises_code("format_too_new", "format 2", "Upgrade"):
        await orphans.stop_all(tmp_path)

    assert is_alive(payload.pid)


async def test_a_claim_keeps_its_version_when_a_power_loss_has_taken_the_launch(host):
    await host.attempt(["true"]).run()
    (host.directory.path / "launch").write_bytes(b"")
    (claim := host.directory.path / "claim").write_bytes(claim.read_bytes().replace(b'"version": 1', b'"version": 2'))

    with raises_code("format_too_new", "format 2", "Upgrade"):
        host.directory.require_known()


async def test_a_supervisor_starts_nothing_from_another_releases_launch(host):
    ending = await host.attempt(["true"], version=2).run()

    assert (ending.state, host.directory.is_claimed()) == ("failed", False)
    assert "Restart the daemon" in ending.reason


def test_the_first_format_of_a_moves_pages_is_read(tmp_path):
    receive(volumes := Volumes(tmp_path / "disks"), 1)

    assert contents(tmp_path) == {tmp_path / "disks/v.dir/file": b"abc"}
    assert trees.digest_of(volumes.path("v.dir")) == DIGEST_1


def test_a_move_from_a_later_release_is_refused(tmp_path):
    with raises_code("format_too_new", "format 2", "Upgrade"):
        receive(Volumes(tmp_path / "disks"), 2)

    assert list(tmp_path.iterdir()) == []


async def test_a_later_releases_cleanup_record_is_not_acted_on(tmp_path):
    (tmp_path / "receipts").mkdir()
    (tmp_path / "receipts/t1").write_text('{"format": 2}')
    before = contents(tmp_path)

    with pytest.raises(StorageError, match=r"has format 2.*Upgrade"):
        await ContainerGc(SimpleNamespace(persistent=tmp_path), None, None, {}).create_cleanup_record("t1", None)

    assert contents(tmp_path) == before

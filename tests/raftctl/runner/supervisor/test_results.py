"""A batch task's stdout is stored whole, or else the task fails."""

import json

import pytest

from raftctl.runner.supervisor import protocol
from raftctl.runner.task_directory import TaskDirectory
from statemachine.runtime.concurrency import running
from tests.raftctl.host import until
from tests.system.faults.disks import SmallDisk
from tests.system.processes import Family, is_alive

WHEN_OPEN = "until [ -e {gate} ]; do sleep 0.02; done; {then}"


@pytest.fixture
def disk(host, tmp_path):
    """A small disk that holds the task's directory."""
    disk = SmallDisk(tmp_path / "disk")
    disk.mount()
    host.directory = TaskDirectory(disk.path / "t1")
    yield disk
    Family(tmp_path).end()
    disk.unmount()


def stored(host, stream):
    return sum(segment.stat().st_size for segment in host.directory.path.glob(f"{stream}.*"))


async def test_a_result_passes_the_limit_that_stderr_and_sidecars_are_held_to(host):
    sidecars = {"helper": ["sh", "-c", "head -c 8000 /dev/zero; touch said"]}
    script = WHEN_OPEN.format(gate="said", then="head -c 8000 /dev/zero | tee /dev/stderr")

    await host.attempt(["sh", "-c", script], sidecars=sidecars, output_limit=800, stdout_is_result=True).run()

    assert [stored(host, stream) for stream in ("stdout", "stderr", "sidecar-helper")] == [8000, 800, 800]


@pytest.mark.parametrize("script", ["echo little", "exec yes"])
async def test_a_task_whose_stdout_finds_no_room_in_time_fails_and_says_so(host, disk, tmp_path, script):
    command = ["sh", "-c", WHEN_OPEN.format(gate=tmp_path / "open", then=script)]
    async with running(host.attempt(command, stdout_is_result=True, stdout_timeout=0.2).run()) as run:
        await host.payload()
        disk.fill()
        (tmp_path / "open").touch()
        ending = await run

    assert ending.state == "failed" and "out of disk space" in ending.reason and "stdout" in ending.reason


async def test_a_task_that_ends_on_a_full_disk_succeeds_once_its_stdout_is_stored(host, disk, tmp_path):
    command = ["sh", "-c", WHEN_OPEN.format(gate=tmp_path / "open", then="echo result")]
    async with running(host.attempt(command, stdout_is_result=True).run()) as run:
        payload = await host.payload()
        disk.fill()
        (tmp_path / "open").touch()
        await until(lambda: not is_alive(payload.pid))
        disk.free()

        assert ((await run).state, host.stdout()) == ("succeeded", b"result\n")


async def test_a_supervisor_that_dies_with_stdout_in_its_memory_leaves_no_success(host, tmp_path):
    script = "mkdir ../stdout.0; trap '' TERM; sleep 600 & " + WHEN_OPEN.format(gate="open", then="echo result")
    payload = await host.abandon(["sh", "-c", script], stdout_is_result=True, grace=600)
    supervisor = payload.parent()
    supervisor.suspend()  # If it saw the failed write before the exit, it would stop the task and record no exit yet.
    await until(lambda: supervisor.status() == "stopped")  # Resuming cancels a stop that is still pending.
    (host.directory.work / "open").touch()
    await until(lambda: not is_alive(payload.pid))
    supervisor.resume()
    await until(host.directory.exit)
    supervisor.kill()

    assert (await host.successor().run()).state == "failed"


async def test_a_write_that_fails_for_another_cause_stops_the_task_at_once(host):
    ending = await host.attempt(["sh", "-c", "mkdir ../stdout.0; echo; sleep 600"], stdout_is_result=True).run()

    assert ending.state == "failed" and "stdout" in ending.reason and "Is a directory" in ending.reason


async def test_a_launch_file_of_release_0_1_is_run_and_stopped(host):
    async def prepare(task, directory, prepare=host.prepare):
        await prepare(task, directory)
        launch = json.loads((path := directory.path / protocol.LAUNCH).read_text())
        for field in ("stop_scope", "stdout_is_result", "stdout_timeout", "storage", "shared_oom_counter"):
            del launch[field]
        path.write_text(json.dumps(launch))

    host.prepare = prepare

    ending = await host.attempt(["sh", "-c", "echo ran; exec sleep 600"], timeout=0.5).run()

    assert (ending.reason, ending.exit_code, host.stdout()) == ("timed out", 143, b"ran\n")

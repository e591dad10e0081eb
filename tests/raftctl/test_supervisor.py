"""An attempt and the spawner in this process, with real supervisors and payloads."""

import asyncio
import contextlib
import os
import signal

import psutil
import pytest

from raftctl.runner.attempt import Attempt
from raftctl.runner.spawner import Spawner, inherited_environment
from raftctl.runner.streams import Stream
from raftctl.runner.task_directory import Launch, TaskDirectory
from statemachine.concurrency import running
from statemachine.model.tasks import Task, TaskState
from tests.system.payloads import Gate
from tests.system.processes import Family, eventually, is_alive


class Host:
    """One task's directory, and as many attempts at it as there are daemons that come and go."""

    def __init__(self, path, spawner):
        self.directory, self.spawner = TaskDirectory(path), spawner

    async def prepare(self, task, directory):
        directory.clear_work()
        directory.write_launch(self._launch)

    def attempt(self, command, state=TaskState.ASSIGNED, timeout=None, **limits):
        self._launch = Launch("t1", list(command), inherited_environment(), timeout, **limits)
        self._reports = asyncio.Queue()
        attempt = Attempt(self.directory, self.prepare, self.spawner, self._reports.put_nowait)
        attempt.assign(Task("t1", "job", 1, 0, state=state))
        return attempt

    async def payload(self):
        """The payload's process, once the latest attempt has reported that it runs."""
        return psutil.Process((await self._reports.get()).pid)

    def stdout(self):
        return Stream(self.directory.path, "stdout").read(0, 2**20)[1]

    async def first_output(self):
        return await asyncio.to_thread(eventually, self.stdout)


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    family = Family(tmp_path)
    usual = signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # As for a daemon that a script starts with `&`.
    with contextlib.closing(Spawner()) as spawner:
        signal.signal(signal.SIGQUIT, usual)
        yield Host(tmp_path / "t1", spawner)
    family.end()


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path)


@pytest.fixture
def gated(gate):
    return ["env", "RAFTCTL_SLOT=0", "RAFTCTL_NODE=here", *gate.command("echo done")]


@pytest.mark.parametrize(
    ("command", "state", "exit_code", "reason"),
    [
        (["true"], "succeeded", 0, None),
        (["sh", "-c", "exit 3"], "failed", 3, "exit code 3"),
        (["sh", "-c", "kill -KILL $$"], "failed", 137, "exit code 137 (SIGKILL)"),
        (["no-such-program"], "failed", 127, "cannot run no-such-program: command not found"),
        (["/"], "failed", 126, "cannot run /: Permission denied"),
    ],
)
async def test_the_ending_says_what_became_of_the_payload(host, command, state, exit_code, reason):
    ending = await host.attempt(command).run()

    assert (ending.state, ending.exit_code, ending.reason) == (state, exit_code, reason)


async def test_a_claimed_task_never_starts_twice(host, gate, gated):
    gate.open()

    endings = await asyncio.gather(*(host.attempt(gated).run() for _ in range(3)))
    endings.append(await host.attempt(gated).run())

    assert len(gate.runs()) == 1
    assert {ending.state for ending in endings} == {"succeeded"}


async def test_a_new_daemon_adopts_a_running_task(host, gate, gated):
    async with running(host.attempt(gated).run()):
        payload = await host.payload()
    host.spawner.close()

    async with running(host.attempt(gated, TaskState.RUNNING).run()) as adopted:
        assert await host.payload() == payload
        gate.open()
        assert (await adopted).state == "succeeded"

    assert (host.stdout(), len(gate.runs())) == (b"done\n", 1)


async def test_a_killed_supervisor_loses_its_task_and_takes_the_payloads_group_along(host):
    command = ["sh", "-c", "sleep 600 & echo $!; wait"]
    async with running(host.attempt(command).run()) as attempt:
        payload, child = await host.payload(), int(await host.first_output())

        payload.parent().kill()

        assert (await attempt).state == "lost"
    eventually(lambda: not is_alive(payload.pid) and not is_alive(child), timeout=10)
    assert (await host.attempt(command).run()).state == "lost"


async def test_a_task_that_ran_but_left_no_record_is_lost_and_not_run_again(host, gate, gated):
    assert (await host.attempt(gated, TaskState.RUNNING).run()).state == "lost"
    assert gate.runs() == []


async def test_a_task_that_is_stopped_before_it_starts_never_runs(host, gate, gated):
    attempt = host.attempt(gated)
    attempt.stop()

    assert (await attempt.run()).state == "stopped"
    assert not host.directory.is_claimed()


@pytest.mark.parametrize(("trap", "grace", "exit_code"), [("exit 5", 600, 5), ("", 0.05, 137)])
async def test_a_stop_asks_first_and_kills_after_the_grace(host, trap, grace, exit_code):
    attempt = host.attempt(["sh", "-c", f"trap '{trap}' TERM; echo ready; while :; do sleep 0.05; done"], grace=grace)
    async with running(attempt.run()) as run:
        await host.first_output()
        attempt.stop()
        ending = await run

    assert (ending.state, ending.exit_code) == ("stopped", exit_code)


async def test_what_a_payload_leaves_in_the_background_ends_with_it(host):
    assert (await host.attempt(["sh", "-c", "sleep 600 & echo $!"]).run()).state == "succeeded"

    eventually(lambda: not is_alive(int(host.stdout())))


@pytest.mark.parametrize(("size", "cut"), [(1000, []), (1001, ["stdout"]), (10**6, ["stdout"])])
async def test_output_past_the_limit_is_dropped_and_the_payload_goes_on(host, size, cut):
    ending = await host.attempt(["head", "-c", str(size), "/dev/zero"], output_limit=1000).run()

    assert (ending.state, len(host.stdout()), host.directory.result().cut) == ("succeeded", 1000, cut)


async def test_a_payload_inherits_no_descriptor_and_no_ignored_signal(host):
    await host.attempt(["sh", "-c", "ls /proc/$$/fd; grep SigIgn /proc/$$/status"]).run()

    *descriptors, _, mask = host.stdout().split()
    assert descriptors == [b"0", b"1", b"2"]
    assert [number for number in signal.valid_signals() if int(mask, 16) >> (number - 1) & 1] == []


async def test_a_spawner_that_died_is_replaced(host, tmp_path):
    [spawner] = Family(tmp_path).members()
    os.kill(spawner.pid, signal.SIGKILL)

    assert (await host.attempt(["true"]).run()).state == "succeeded"

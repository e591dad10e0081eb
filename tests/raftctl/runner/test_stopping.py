"""Signals, grace, timeouts and sidecars, with real supervisors."""

import os
import time
from unittest.mock import Mock

import psutil
import pytest

from raftctl.runner.health.monitor import HealthMonitor
from raftctl.runner.supervisor import protocol
from raftctl.runner.task_directory import LaunchService
from statemachine.model.jobs.spec import HealthSpec
from statemachine.runtime.concurrency import running
from tests.raftctl.host import IDLE, until
from tests.system.processes import Family, descendants, is_alive
from tests.transports.links import soon


def noting(name, signal="TERM", then="exit"):
    """Return shell code that records when it is ready, and when it has received the signal."""
    return f'trap "echo {name} >> signalled; {then}" {signal}; echo $$ >> ready; {IDLE}'


def shell(code):
    return ["sh", "-c", code]


async def test_the_jobs_signal_reaches_the_whole_tree_and_sigkill_follows_the_grace(host):
    script = (
        f"sh -c '{noting('child', 'USR1')}' & setsid sh -c '{noting('detached', 'USR1')}' & "
        f"(setsid sh -c '{noting('stubborn', 'USR1', then=':')}' &); {noting('payload', 'USR1')}"
    )
    attempt = host.attempt(shell(script), stop_signal="USR1", grace=1)
    async with running(attempt.run()) as run:
        await until(lambda: len(host.written("ready")) == 4)
        asked = time.time()
        attempt.stop()
        ending = await run

    assert sorted(host.written("signalled")) == ["child", "detached", "payload", "stubborn"]
    assert ending.state == "stopped"
    assert ending.ended_at - asked >= 1
    assert not any(is_alive(int(pid)) for pid in host.written("ready"))


@pytest.mark.parametrize("payload_first", [False, True])
async def test_a_shutdown_gives_the_task_its_grace_and_loses_it_although_it_exits_0(host, payload_first):
    payload = await host.abandon(shell(noting("payload", then="exit 0")))
    await until(lambda: host.written("ready"))
    (supervisor := payload.parent()).suspend()
    await until(lambda: supervisor.status() == psutil.STATUS_STOPPED)
    if payload_first:
        payload.terminate()
        await until(lambda: not is_alive(payload.pid))

    supervisor.terminate()
    supervisor.resume()
    ending = await host.successor().run()

    assert (ending.state, host.written("signalled")) == ("lost", ["payload"])
    assert "the machine shuts down" in ending.reason


async def test_a_process_that_the_signal_orphans_gets_the_signal_too(host):
    attempt = host.attempt(shell(f"setsid sh -c '{noting('detached')}' & wait"), grace=5)
    async with running(attempt.run()) as run:
        payload = await host.payload()
        await until(lambda: host.written("ready"))
        for process in (payload, supervisor := payload.parent()):
            process.cpu_affinity([min(os.sched_getaffinity(0))])
        os.sched_setscheduler(supervisor.pid, os.SCHED_IDLE, os.sched_param(0))  # So the payload dies at once.
        attempt.stop()
        await run

    assert host.written("signalled") == ["detached"]


async def test_a_frozen_payload_is_woken_to_hear_the_signal(host):
    attempt = host.attempt(shell(noting("payload")), grace=600)
    async with running(attempt.run()) as run:
        await until(lambda: host.written("ready"))
        (await host.payload()).suspend()
        attempt.stop()

        assert ((await run).state, host.written("signalled")) == ("stopped", ["payload"])


async def test_a_services_task_whose_health_cannot_be_checked_is_stopped(host):
    serving = LaunchService(["http"], "127.0.0.1", "127.0.0.1", HealthSpec("http"), 600)
    payload = await host.abandon(["sleep", "600"], ports=["PORT"], serving=serving)
    (host.directory.path / protocol.CLAIM).write_bytes(b"")  # Only that says which port it was given.

    ending = await soon(host.successor().run())

    assert ending.state == "failed" and "cannot check its health" in ending.reason
    assert not is_alive(payload.pid)


async def test_a_services_task_is_stopped_although_its_withdrawal_fails(host, monkeypatch):
    monkeypatch.setattr(HealthMonitor, "drain", Mock(side_effect=RuntimeError("can't start new thread")))
    attempt = host.attempt(["sleep", "600"], serving=LaunchService([], "127.0.0.1", "127.0.0.1", HealthSpec(), 600))
    async with running(attempt.run()) as run:
        await host.payload()
        attempt.stop()

        assert (await soon(run)).state == "stopped"


async def test_a_timeout_holds_while_the_daemon_is_down(host):
    async with running(host.attempt(["sleep", "600"], timeout=0.7).run()):
        await until(host.directory.is_claimed)
    host.spawner.close()

    assert not is_alive((await until(host.directory.exit)).pid)

    ending = await host.successor().run()
    assert (ending.state, ending.reason) == ("failed", "timed out")
    assert ending.ended_at - ending.started_at >= 0.7


async def test_sidecars_start_before_the_payload_and_stop_after_it(host):
    sidecar = shell(f"echo out; echo err >&2; {noting('sidecar')}")
    lingering = noting("payload", then="sleep 0.1; echo finished >> signalled; exit")
    payload = f"cat /proc/$PPID/task/$PPID/children > elders; {lingering}"
    attempt = host.attempt(shell(payload), sidecars={"helper": sidecar})
    async with running(attempt.run()) as run:
        await until(lambda: len(host.written("ready")) == 2)
        main = str((await host.payload()).pid)
        attempt.stop()
        await run

    assert host.written("elders") == [*set(host.written("ready")) - {main}, main]
    assert host.written("signalled") == ["payload", "finished", "sidecar"]
    assert host.stream("sidecar-helper").read(0, 8)[1] == b"out\nerr\n"


async def test_a_sidecar_that_fails_is_started_again_and_one_that_succeeds_is_not(host):
    sidecars = {
        "flaky": shell("echo run >> flaky; [ -e failed ] && touch well && exec sleep 600; touch failed; exit 1"),
        "once": shell("echo run >> once"),
    }

    ending = await host.attempt(shell("until [ -e well -a -s once ]; do sleep 0.02; done"), sidecars=sidecars).run()

    assert (ending.state, len(host.written("flaky")), len(host.written("once"))) == ("succeeded", 2, 1)
    assert ending.notes == ("sidecar flaky failed, and was restarted once",)


async def test_a_sidecar_that_cannot_start_fails_the_task_before_its_payload_runs(host, gate, gated):
    ending = await host.attempt(gated, sidecars={"first": ["sleep", "600"], "second": ["no-such-program"]}).run()

    assert (ending.state, ending.reason) == ("failed", "sidecar second: cannot run no-such-program: command not found")
    assert gate.runs() == []
    assert Family(host.directory.path.parent).members().isdisjoint(descendants(os.getpid(), "sleep"))


@pytest.mark.parametrize("supervisor_survives", [True, False])
async def test_a_sidecar_that_outlasts_the_daemon_and_the_payload_is_stopped(host, gate, supervisor_survives):
    sidecars = {"slow": ["setsid", "--wait", *shell(noting("sidecar", then=":"))]}
    payload = await host.abandon(gate.command("exit 7"), sidecars=sidecars, grace=0.3 if supervisor_survives else 600)
    supervisor = payload.parent()
    sidecar = psutil.Process(int((await until(lambda: host.written("ready")))[0]))
    gate.open()
    await until(host.directory.exit)
    if not supervisor_survives:
        supervisor.kill()

    ending = await host.successor().run()

    assert (ending.state, ending.exit_code) == ("failed", 7)
    assert not is_alive(sidecar.pid)

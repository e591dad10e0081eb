"""Signals, grace, timeouts and sidecars, with real supervisors."""

import os
import shutil
import sys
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


SERVER = f"""
import os, signal, subprocess, sys, time

def stop(*_):
    time.sleep(0.3)
    while sys.argv[1:] == ["last"] and open("signalled", "a").tell() < len("worker\\n") * 2:
        time.sleep(0.02)
    print("server", file=open("signalled", "a"), flush=True)
    if sys.argv[1:] != ["stubborn"]:
        os._exit(0)

signal.signal(signal.SIGTERM, stop)
subprocess.Popen(["sh", "-c", os.environ.get("WORKER", {noting("worker")!r})])
subprocess.run(["sh", "-c", {f"setsid sh -c '{noting('worker')}' &"!r}])
time.sleep(600)
"""
"""A server that is slow to act on SIGTERM. One worker is its child, and the other has left its session and its tree."""
MAIN_FIRST, ALL_AT_ONCE = ["server", "worker", "worker"], ["worker", "worker", "server"]


@pytest.fixture
def server(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    return [sys.executable, "-S", str(tmp_path / "server.py")]


async def stop_when_ready(host, command, **details):
    """Stop a task once the server's workers are ready, and return its report and the seconds that it took to stop."""
    attempt = host.attempt(command, **details)
    async with running(attempt.run()) as run:
        await until(lambda: len(host.written("ready")) == 2)
        asked = time.time()
        attempt.stop()
        ending = await run
    assert not any(is_alive(int(pid)) for pid in host.written("ready"))
    return ending, ending.ended_at - asked


@pytest.mark.parametrize(
    ("wrapper", "scope", "order"),
    [
        pytest.param([], None, MAIN_FIRST, id="a program"),
        pytest.param(["env", "A=b"], None, MAIN_FIRST, id="a program behind env"),
        pytest.param(["sh", "-c", 'exec "$@"', "sh"], None, MAIN_FIRST, id="a shell that has become the program"),
        pytest.param([], "all", ALL_AT_ONCE, id="all"),
        pytest.param(["./script"], None, ALL_AT_ONCE, id="a script"),
        pytest.param(["env", "bash", "./script"], None, ALL_AT_ONCE, id="a shell behind env"),
        pytest.param(["busybox", "sh", "./script"], None, ALL_AT_ONCE, id="busybox"),
        pytest.param(["sh", "-c", "trap 'kill $!; wait' TERM; \"$@\" & wait", "sh"], "main", MAIN_FIRST, id="main"),
    ],
)
async def test_the_main_process_gets_the_signal_first_unless_it_is_a_shell(
    host, tmp_path, server, wrapper, scope, order
):
    if wrapper[:1] == ["busybox"] and not shutil.which("busybox"):
        pytest.skip("needs busybox")
    (script := tmp_path / "script").write_text('#!/bin/sh\ntrap : TERM\n"$@"\n:\n')
    script.chmod(0o755)
    wrapper = [str(script) if word == "./script" else word for word in wrapper]
    command = [*wrapper, *server, *["last"] * (order is ALL_AT_ONCE)]

    ending, _ = await stop_when_ready(host, command, stop_scope=scope, grace=20)

    assert (ending.state, host.written("signalled")) == ("stopped", order)


async def test_a_main_process_that_outlasts_the_grace_is_killed_with_all_the_others(host, server):
    ending, seconds = await stop_when_ready(host, [*server, "stubborn"], grace=1)

    assert (ending.exit_code, "worker" in host.written("signalled"), seconds >= 1) == (137, False, True)


@pytest.mark.thorough
async def test_the_processes_that_the_main_one_leaves_get_only_the_rest_of_its_grace(host, server, tmp_path):
    (tmp_path / "server.py").write_text(SERVER.replace("sleep(0.3)", "sleep(3)"))

    _, seconds = await stop_when_ready(host, ["env", f"WORKER={noting('worker', then=':')}", *server], grace=4)

    assert 4 <= seconds < 3 + 4


@pytest.mark.thorough
async def test_a_timeout_signals_the_main_process_first(host, server):
    ending = await host.attempt(server, timeout=3, grace=600).run()

    assert (ending.reason, host.written("signalled")) == ("timed out", MAIN_FIRST)


async def test_a_sidecars_main_process_gets_the_signal_first(host, server):
    in_session = SERVER.replace("setsid ", "")
    await stop_when_ready(host, ["sleep", "600"], sidecars={"server": [*server[:2], "-c", in_session]}, grace=600)

    assert host.written("signalled") == MAIN_FIRST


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


@pytest.mark.parametrize(("was_stopped", "state"), [(False, "lost"), (True, "stopped")])
async def test_a_task_is_lost_to_a_shutdown_only_if_nobody_had_stopped_it(host, was_stopped, state):
    attempt = host.attempt(["sleep", "600"])
    async with running(attempt.run()) as ended:
        await host.payload()
        if was_stopped:
            attempt.stop()
        attempt.stop(is_shutdown=True)

        assert (await ended).state == state
    assert (await host.successor().run()).state == state

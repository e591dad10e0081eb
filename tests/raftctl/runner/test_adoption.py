"""A daemon that finds a task already started adopts only an authenticated supervisor, and signals nothing else."""

import asyncio
import contextlib
import json
import subprocess
from hashlib import blake2b

import pytest
from hypothesis import HealthCheck, example, given, settings, strategies as st
from msgspec.structs import replace

from raftctl.runner import orphans
from raftctl.runner.supervisor import client, protocol
from raftctl.runner.task_directory import Launch, TaskDirectory
from statemachine.runtime.concurrency import running
from tests.fuzzing import damaged
from tests.raftctl.host import until
from tests.system.processes import TIMEOUT, is_alive
from transports import unix

GREETING = b'{"version": 1}\n'


@pytest.fixture(autouse=True)
def _long_timeout(monkeypatch):
    """Lengthen the timeout.

    The fake supervisors run on the test's own loop, so a stall would look like their silence.
    """
    monkeypatch.setattr(client, "TIMEOUT", TIMEOUT)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT", 0.1)


@contextlib.asynccontextmanager
async def listening(directory, speech, *, hang_up=False):
    """Run a fake supervisor at the task's socket. Yield what it receives, which is complete after the block."""
    heard, visits = bytearray(), []

    async def attend(reader, writer):
        visits.append(asyncio.current_task())
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            writer.write(speech)
            if hang_up:
                writer.write_eof()
            heard.extend(await reader.read())

    async with await asyncio.start_unix_server(attend, sock=unix.bind(directory.socket)):
        yield heard
        await asyncio.gather(*visits)


async def ask(directory, request):
    """Return a real supervisor's first message, and its answer to a challenge."""
    reader, writer = await asyncio.open_unix_connection(sock=unix.connect(directory.socket))
    with contextlib.closing(writer):
        writer.write(request)
        return await reader.readline() + await reader.readline()


async def test_a_task_that_ended_while_the_daemon_was_away_reports_its_true_result(host, gate):
    await host.abandon(gate.command("echo out; exit 7"))
    gate.open()
    await until(lambda: not host.directory.is_locked())

    ending = await host.successor().run()

    assert (ending.state, ending.exit_code, host.stdout()) == ("failed", 7, b"out\n")


@pytest.mark.parametrize(
    ("speech", "cause"),
    [
        (b"", "it does not answer"),
        (b"HTTP/1.1 400 Bad Request\r\n", "it does not speak as one"),
        (b"x" * 5000, "it does not speak as one"),
        (GREETING, "it does not answer"),
        (b'{"version": 99}\n', "it speaks version 99, which this release does not know"),
    ],
    ids=["silent", "foreign", "endless", "unproved", "newer"],
)
async def test_a_stranger_that_holds_the_lock_is_asked_nothing_and_the_task_is_lost(host, request, speech, cause):
    if cause == "it does not answer":
        request.getfixturevalue("impatient")
    await host.kill_supervisor(await host.abandon(["sleep", "600"]))
    (attempt := host.successor()).stop()

    with host.directory.lock():
        async with listening(host.directory, speech) as heard:
            ending = await attempt.run()

    assert (ending.state, ending.reason) == ("lost", f"its supervisor could not be adopted: {cause}")
    assert protocol.STOP not in heard


async def test_a_proof_that_is_replayed_is_refused(host):
    payload = await host.abandon(["sleep", "600"])
    recording = await ask(host.directory, protocol.PROVE + b"0" * 32 + b"\n")
    await host.kill_supervisor(payload)
    (attempt := host.successor()).stop()

    with host.directory.lock():
        async with listening(host.directory, recording) as heard:
            ending = await attempt.run()

    assert (ending.state, ending.reason) == ("lost", "its supervisor could not be adopted: its proof is wrong")
    assert heard.startswith(protocol.PROVE)
    assert protocol.STOP not in heard


async def test_a_lock_that_is_held_with_nobody_listening_loses_the_task(host, impatient):
    await host.kill_supervisor(await host.abandon(["sleep", "600"]))

    with host.directory.lock():
        ending = await host.successor().run()

    assert (ending.state, ending.reason.partition(": ")[2]) == ("lost", "nothing answers at its socket")


async def test_another_tasks_supervisor_is_not_adopted_or_stopped(host, tmp_path):
    payload = await host.abandon(["sleep", "600"])
    (other := TaskDirectory(tmp_path / "t2")).path.mkdir()
    other.write_launch(replace(host.directory.launch(), task="t2"))
    other.socket.symlink_to(host.directory.socket)

    with pytest.raises(client.UnknownSupervisor, match="its proof is wrong"):
        async with client.connect(other) as connection:
            connection.stop()

    assert is_alive(payload.pid)


async def test_the_first_version_of_the_handshake_stays_as_it_was_released(tmp_path):
    (directory := TaskDirectory(tmp_path / "t1")).path.mkdir()
    directory.write_launch(launch := Launch("t1", ["true"], {}))

    async def old_supervisor(reader, writer):
        with contextlib.closing(writer):
            writer.write(GREETING)
            nonce = (await reader.readline()).removeprefix(b"prove ").strip()
            proof = blake2b(b"%b t1 %b" % (nonce, launch.boot.encode()), key=launch.secret.encode(), digest_size=32)
            writer.write(json.dumps({"proof": proof.hexdigest(), "pid": 42}).encode() + b"\n")

    server = await asyncio.start_unix_server(old_supervisor, sock=unix.bind(directory.socket))
    async with server, client.connect(directory) as connection:
        assert connection.pid == 42


async def test_a_payload_does_not_run_on_under_a_supervisor_of_an_unknown_version(host, monkeypatch):
    payload = await host.abandon(["env", "-i", f"HOME={host.directory.path.parent}", "sleep", "600"])
    await until(lambda: payload.name() == "sleep")
    monkeypatch.setattr(protocol, "KNOWN_VERSIONS", (0,))

    ending = await host.successor().run()

    assert ending.state == "lost"
    assert "it speaks version 1" in ending.reason
    await until(lambda: not is_alive(payload.pid) and not host.directory.is_locked())
    assert (await host.successor().run()).state == "lost"


async def test_a_killed_supervisors_payload_is_dead_before_it_is_reported_lost_even_outside_its_session(host):
    payload = await host.abandon(["sh", "-c", "setsid sh -c 'env -i sleep 600 & echo $$ $!; wait' & wait"])
    escaped = [int(pid) for pid in (await host.first_output()).split()]
    await host.kill_supervisor(payload)
    assert all(map(is_alive, escaped))

    with subprocess.Popen(["cat"], cwd=host.directory.work, stdin=subprocess.PIPE) as bystander:
        ending = await host.successor().run()

        assert (ending.state, bystander.poll()) == ("lost", None)
    assert not any(map(is_alive, escaped))


async def test_a_frozen_supervisor_is_waited_for_and_its_task_is_not_lost(host, gate, gated, impatient, monkeypatch):
    payload, verdicts, judge = await host.abandon(gated), [], client._is_only_slow
    monkeypatch.setattr(client, "_is_only_slow", lambda found: verdicts.append(judge(found)) or verdicts[-1])
    (supervisor := payload.parent()).suspend()

    async with running(host.successor().run()) as run:
        await until(lambda: len(verdicts) >= 3 or run.done())
        supervisor.resume()
        gate.open()

        assert (await run).state == "succeeded"
    assert len(gate.runs()) == 1


async def test_a_supervisor_shrugs_off_garbage_at_its_socket(host):
    payload = await host.abandon(["sleep", "600"])

    for garbage in (b"\xff" * 300, b"stop now\nprove\n\n" + bytes(300)):
        with contextlib.suppress(ConnectionError):
            assert await ask(host.directory, garbage) == GREETING

    async with client.connect(host.directory) as connection:
        assert connection.pid == payload.pid
    assert is_alive(payload.pid)


async def test_tasks_can_be_counted_and_stopped_with_no_daemon(host, tmp_path):
    payload = await host.abandon(["sleep", "600"])

    assert await asyncio.to_thread(orphans.count, tmp_path) == 1
    assert await orphans.stop_all(tmp_path) == 1

    assert not is_alive(payload.pid)
    assert (await host.successor().run()).state == "stopped"


@settings(suppress_health_check=list(HealthCheck))
@given(damaged(GREETING + b'{"proof": "%b", "pid": 42}\n' % (b"0" * 64)) | st.binary())
@example(b'{"x":' + b"[" * 1000 + b"\n")
@example(GREETING + b'{"proof": "\\ud800\xc3\xa9", "pid": 1}\n')
def test_no_speech_passes_for_a_handshake(tmp_path, speech):
    directory = TaskDirectory(tmp_path)
    directory.write_launch(Launch(tmp_path.name, ["true"], {}))

    async def meet():
        async with listening(directory, speech, hang_up=True):
            with pytest.raises((client.UnknownSupervisor, ConnectionError)):
                async with client.connect(directory):
                    pass

    asyncio.run(meet())

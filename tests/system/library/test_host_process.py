"""The library does not disturb the process that uses it."""

import asyncio
import ctypes
import signal
import subprocess
import time

import pytest

import statemachine as sm
from tests.statemachine.kernel.bank import app
from tests.system.harness import TIMEOUT, eventually
from tests.system.library.rigs import LOOPBACK, ROOT, Program, at_once, contenders, is_free, new_peers


def test_importing_using_and_closing_leave_no_output_handler_thread_or_descriptor(shared, node, tmp_path):
    host = Program(shared, "hosts", "leaves_no_trace", node.data_dir, tmp_path / "a", stderr=subprocess.PIPE)

    assert host.communicate(timeout=TIMEOUT) == ("", "")
    assert host.returncode == 0


def test_many_threads_share_one_client(client, key):
    client.kv.put(key, "0")

    def increment(_):
        for _ in range(2):
            with client.lock(key):
                client.kv.put(key, str(int(client.kv.get(key).value) + 1))

    at_once(increment, range(16))

    assert client.kv.get(key).value == b"32"


def test_a_forked_child_uses_its_parents_client_and_mirror_and_leaves_its_lock_alone(shared, node, key):
    host = Program(shared, "hosts", "forks", node.data_dir, key)

    assert host.communicate(timeout=TIMEOUT)[0] == "from the child\nfrom the parent\n"
    assert host.returncode == 0


@pytest.mark.thorough
def test_the_mirror_of_a_child_forked_in_an_outage_shows_what_it_had_and_then_catches_up(replicas, cluster):
    node = replicas.bootstrap()
    node.kv.put("rate", "old")
    with Program(cluster, "hosts", "forks_in_an_outage", replicas.root / "a", "rate") as host:
        assert host.hear() == "loaded"
        node.close()

        assert host.ask() == "old"
        replicas.open().kv.put("rate", "new")
        assert host.hear() == "new"


@pytest.mark.thorough
def test_a_forked_child_uses_its_parents_replica_and_neither_harms_it_nor_keeps_its_port(cluster):
    host = Program(cluster, "hosts", "forks_a_replica", cluster.root, *new_peers(1))

    first, last = host.communicate(timeout=TIMEOUT)[0].splitlines()

    assert first == "the child holds it: False"
    assert last == "the port is free"


@pytest.mark.parametrize("locks_held_here", [["wanted"], []], ids=["waiting", "holding"])
def test_ctrl_c_leaks_no_lock_or_waiter(replicas, cluster, locks_held_here):
    node = replicas.bootstrap()
    for name in locks_held_here:
        replicas.enter_context(node.lock(name))
    with Program(cluster, "hosts", "is_interrupted", replicas.root / "a", "wanted") as host:
        eventually(lambda: contenders(node) == len(locks_held_here) + 1)

        host.send_signal(signal.SIGINT)

        assert "interrupted\n" in host.stdout
        assert contenders(node) == len(locks_held_here)
        host.tell()


async def test_cancellation_at_any_step_leaks_no_lock_or_waiter(replicas):
    node = replicas.bootstrap()
    async with sm.connect_async(replicas.root / "a") as client:

        async def hold():
            async with client.lock("wanted", ttl=300):
                await asyncio.Event().wait()

        for steps in range(20):
            rivals = [asyncio.create_task(hold()) for _ in range(2)]
            for _ in range(steps):
                await (asyncio.sleep(0) if steps < 10 else client.kv.get("a round trip"))
            for rival in rivals:
                rival.cancel()
            await asyncio.wait(rivals)

            assert contenders(node) == 0


@pytest.mark.thorough
async def test_the_locks_of_clients_and_an_async_replica_outlast_a_block_of_their_thread_and_loop(replicas):
    first = replicas.bootstrap()
    replicas.join(first, "b")
    invite = first.invite()
    async with (
        sm.AsyncReplica.join(replicas.root / "c", app, peer=invite.peer, code=invite.code, listen=LOOPBACK) as replica,
        sm.connect_async(replicas.root / "a") as client,
        replica.lock("replica", ttl=2),
        client.lock("async", ttl=2),
    ):
        with first.lock("blocking", ttl=2):
            time.sleep(2.5)

            assert [name for name in ("replica", "async", "blocking") if is_free(first, name)] == []


@pytest.mark.thorough
def test_a_c_call_that_holds_the_gil_past_the_ttl_loses_the_lock_as_the_manual_says(client, key):
    with pytest.raises(sm.LockLost), client.lock(key, ttl=1) as held:
        ctypes.PyDLL(None).usleep(1_200_000)

        assert held.lost.is_set()
    assert "GIL" in (ROOT / "docs/python.md").read_text()

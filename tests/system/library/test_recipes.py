"""The blocking client's recipes and `raftctl locks`, with real processes."""

import gc
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import statemachine as sm
from tests.errors import raises_code
from tests.system.harness import TIMEOUT, eventually
from tests.system.library.rigs import Program, at_once, is_free


def test_a_lock_object_is_acquired_released_and_used_as_a_decorator(client, key):
    lock = client.lock(key)
    for _ in range(2):
        client.kv.put(key, b"", if_held=lock.acquire())
        assert not is_free(client, key)
        lock.release()

    assert lock(is_free)(client, key) is False
    assert is_free(client, key)
    client.lock(key).acquire()
    gc.collect()
    assert not is_free(client, key)


def test_an_item_returns_if_its_block_raises_or_its_client_is_closed(node, client, key):
    queue = client.queue(key)
    queue.put(b"\xff")

    with pytest.raises(ZeroDivisionError), queue.take():
        raise ZeroDivisionError
    with pytest.raises(sm.LockLost), node.connect() as other, other.queue(key).take(0):
        other.close()
    with queue.take(0) as item:
        client.kv.put(key, item.value, if_held=item)

    assert (item.value, item.attempt) == (b"\xff", 3)
    with raises_code("lock_not_free", key), queue.take(0):
        pass


def test_an_operator_finds_a_locks_holder_and_revokes_it(node, client, key):
    with pytest.raises(sm.LockLost), client.lock(key, ttl=4) as held:
        ((holder,),) = [lock["holders"] for lock in node.json("locks", "ls", key)]
        assert (holder["token"], holder["host"], holder["pid"]) == (held.token, socket.gethostname(), os.getpid())
        for command in "ls", "inspect":
            assert str(os.getpid()) in node.run("locks", command, key).stdout
        node.fails("not_found", "locks", "revoke", key, "--token", held.token + 1, naming=[key])

        node.run("locks", "revoke", key, "--token", held.token)

        assert held.lost.wait(TIMEOUT)
    assert next(client.locks.watch(key)).holders == ()


@pytest.mark.thorough
def test_what_a_killed_process_held_passes_on(cluster):
    node = cluster.add()
    with node.connect() as client:
        client.queue("queue").put(b"mail")
        with Program(cluster, "recipes", node.data_dir) as program:
            try:
                assert program.hear() == "mail"
                assert not is_free(client, "shared") and not is_free(client, "semaphore")
                eventually(lambda: barrier_error(client, 2) == "limit_differs")
            finally:
                program.kill()

        with client.semaphore("semaphore", 1, timeout=TIMEOUT), client.lock("shared", timeout=TIMEOUT):
            with client.queue("queue").take(TIMEOUT) as item:
                assert (item.value, item.attempt) == (b"mail", 2)
            eventually(lambda: barrier_error(client, 2) == "lock_not_free")


def barrier_error(client, parties):
    with pytest.raises(sm.Error) as caught:
        client.barrier("barrier", parties).wait(0)
    return caught.value.code


@pytest.mark.thorough
def test_holders_and_waiters_keep_their_places_when_the_leader_is_killed(cluster):
    cluster.form(3)
    leader = cluster.leader()
    with cluster.followers()[0].connect(timeout=TIMEOUT) as client, ThreadPoolExecutor() as pool:
        queue, barrier = client.queue("queue"), client.barrier("barrier", 3)
        semaphore = client.semaphore("semaphore", 1, timeout=TIMEOUT)
        queue.put(b"mail")
        with semaphore as held, queue.take() as item:
            next_holder, waiter = pool.submit(semaphore.acquire), pool.submit(barrier.wait, TIMEOUT)
            eventually(lambda: client.locks.inspect("semaphore").waiters)
            eventually(lambda: barrier_error(client, 2) == "limit_differs")

            leader.kill()

            client.kv.put("key", item.value, if_held=held)
            assert not next_holder.done() and not waiter.done()
        at_once(barrier.wait, [TIMEOUT, TIMEOUT])

        waiter.result()
        assert next_holder.result().token > held.token
        with pytest.raises(sm.Timeout), queue.take(0):
            pass


def test_a_lock_that_is_never_released_ends_quietly_with_its_event_loop(node, client, key):
    lock = f"sm.connect_async({str(node.data_dir)!r}).lock({key!r}, ttl=300)"
    program = f"import asyncio, statemachine as sm; asyncio.run({lock}.acquire())"

    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=TIMEOUT, check=True)

    assert ended.stderr == b""
    assert is_free(client, key)


def test_a_thread_releases_another_threads_hold_only_by_naming_it(client, key):
    lock = client.lock(key)
    with ThreadPoolExecutor(1) as other:
        with lock, pytest.raises(sm.Invalid):
            other.submit(lock.release).result()
        held = lock.acquire()
        with pytest.raises(sm.Invalid):
            other.submit(lock.release).result()
        assert not is_free(client, key)

        other.submit(lock.release, held).result()

    assert is_free(client, key)


def test_a_watch_of_a_lock_times_out_and_is_closed_from_another_thread(client, key):
    with client.locks.watch(key) as states, ThreadPoolExecutor(1) as other:
        assert states.next(TIMEOUT).holders == ()
        with pytest.raises(sm.Timeout):
            states.next(0.05)
        with client.lock(key) as held:
            assert [each.token for each in states.next(TIMEOUT).holders] == [held.token]
        assert next(states).holders == ()
        rest = other.submit(list, states)
        eventually(rest.running)

        states.close()

        assert rest.result(TIMEOUT) == []


def test_an_admin_finds_an_abandoned_queue_and_clears_it(node, client, key):
    client.queue(key).put(b"12345")
    assert {"name": key, "ready": 1, "taken": 0, "size": 5} in node.json("queue", "ls")
    assert key in node.run("queue", "ls").stdout

    assert node.json("queue", "clear", key) == {"name": key, "removed": 1}

    assert client.queue(key).count() == 0

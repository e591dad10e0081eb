"""A program that ends without releasing what it holds exits, and leaves nothing held."""

import subprocess

import pytest

import statemachine as sm
from tests.system.harness import TIMEOUT
from tests.system.library.rigs import Program


def run_to_its_end(cluster, scenario, directory, key):
    program = Program(cluster, "exits", scenario, directory, key, stderr=subprocess.PIPE)
    try:
        output, errors = program.communicate(timeout=TIMEOUT)
    finally:
        program.kill()
    assert program.returncode == 0, errors
    return output, errors


def test_the_exit_releases_locks_sessions_elections_and_queue_items(shared, node, client, key):
    assert run_to_its_end(shared, "everything", node.data_dir, key) == ("", "")

    assert not client.locks.list(key)
    assert [entry.key for entry in client.kv.list(key)] == [f"{key}/late"]
    with client.queue(key).take(timeout=0) as item:
        assert item.value == b"item"


@pytest.mark.parametrize("scenario", ["exit_handler", "late_thread", "forks"])
def test_a_lock_is_held_until_its_own_process_has_run_all_of_its_code(shared, node, client, key, scenario):
    run_to_its_end(shared, scenario, node.data_dir, key)

    assert client.kv.get(f"{key}/late").value == b"yes"
    assert not client.locks.list(key)


def test_a_call_from_a_finalizer_at_shutdown_is_refused_and_a_release_is_quiet(shared, node, client, key):
    assert run_to_its_end(shared, "finalizer", node.data_dir, key) == ("client_closed", "")

    assert not client.locks.list(key)


@pytest.mark.thorough
@pytest.mark.parametrize("scenario", ["daemon_threads", "stuck_hook", "open_loop"])
def test_code_that_never_ends_neither_delays_the_exit_nor_keeps_its_lock(shared, node, client, key, scenario):
    errors = run_to_its_end(shared, scenario, node.data_dir, key)[1]

    assert not client.locks.list(key)
    assert errors == "" or scenario == "open_loop"  # asyncio reports the tasks of a loop that was never closed.


@pytest.mark.thorough
def test_an_unclosed_replica_stops_at_exit_and_keeps_its_data(cluster, tmp_path, key):
    assert run_to_its_end(cluster, "replica", tmp_path / "a", key) == ("", "")

    with sm.Replica.open(tmp_path / "a") as reopened:
        assert reopened.kv.get(key).value == b"kept"
        assert not reopened.locks.list(key)

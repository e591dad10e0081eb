"""`raftctl lock` and `raftctl kv watch`."""

import os
import signal
import sys

import psutil
import pytest

from tests.system.harness import TIMEOUT, eventually, is_alive
from tests.system.library.rigs import is_free


def test_a_command_under_a_lock_gets_a_newer_fence_and_its_exit_code_is_passed_on(node, client, key):
    with client.lock(key) as earlier:
        pass

    done = node.run("lock", key, "--", "sh", "-c", "echo $RAFTCTL_FENCE; exit 7", code=7)

    with client.lock(key, timeout=0) as later:
        assert earlier.token < int(done.stdout) < later.token


@pytest.mark.parametrize(("options", "message"), [(["--timeout", "0"], "not free"), (["--ttl", "soon"], "--ttl")])
def test_a_failure_of_lock_itself_exits_125_and_runs_nothing(node, client, key, options, message):
    with client.lock(key):
        done = node.run("lock", key, *options, "--", "echo", "ran", code=125)

    assert message in done.stderr
    assert done.stdout == ""


def test_a_command_that_is_not_found_exits_127_and_frees_the_lock(node, client, key):
    env = node.env | {"PATH": os.defpath}  # With a directory that this user may not search, it would be 126.

    assert "not found" in node.run("lock", key, "--", "no-such-command", code=127, env=env).stderr
    assert is_free(client, key)


@pytest.mark.thorough
def test_the_command_is_stopped_when_the_lock_is_lost(node, client, key):
    with node.spawn("lock", key, "--ttl", "1", "--", "sh", "-c", "sleep 600 & echo $!; wait") as holder:
        grandchild = int(holder.stdout.readline())
        holder.send_signal(signal.SIGSTOP)
        with client.lock(key):
            holder.send_signal(signal.SIGCONT)

            assert holder.wait(TIMEOUT) == 125
        assert not is_alive(grandchild)
        assert "was lost" in holder.stderr.read()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])
def test_the_command_and_its_children_do_not_outlive_raftctl(node, key, number):
    with node.spawn("lock", key, "--", "sh", "-c", "sleep 600 & echo $$ $!; wait") as holder:
        family = [int(pid) for pid in holder.stdout.readline().split()]
        assert [is_alive(pid) for pid in family] == [True, True]

        holder.send_signal(number)

        eventually(lambda: not any(map(is_alive, family)))


def test_what_the_command_leaves_behind_does_not_outlive_a_raftctl_that_is_killed_while_it_waits_for_that(node, key):
    stubborn = "trap 'echo told' TERM; echo $$; kill $PPID; while :; do sleep 1; done"
    with node.spawn("lock", key, "--ttl", "5m", "--", "sh", "-c", 'sh -c "$0" & wait', stubborn) as holder:
        left = int(holder.stdout.readline())
        assert holder.stdout.readline() == "told\n"

        holder.kill()

        eventually(lambda: not is_alive(left))


def test_a_process_whose_main_thread_has_exited_is_ended_too(node, key):
    program = (
        "import ctypes, os, threading, time; threading.Thread(target=time.sleep, args=[600]).start();"
        "print(os.getpid(), flush=True); ctypes.CDLL(None).pthread_exit(0)"
    )
    with node.spawn("lock", key, "--", "sh", "-c", '"$0" -c "$1" & wait', sys.executable, program) as holder:
        left = int(holder.stdout.readline())
        eventually(lambda: psutil.Process(left).status() == psutil.STATUS_ZOMBIE)

        holder.terminate()

        holder.wait(TIMEOUT)
        assert not is_alive(left)


def test_the_exit_code_is_passed_on_although_raftctl_was_started_with_sigchld_ignored(node, key):
    with node.spawn(
        "lock", key, "--", "sh", "-c", "exit 7", preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    ) as holder:
        assert holder.wait(TIMEOUT) == 7


def test_kv_watch_prints_what_is_there_then_each_change(node, client, key):
    first = client.kv.put(f"{key}/a", "1")
    with node.spawn("kv", "watch", key) as watcher:
        try:
            assert watcher.stdout.readline() == f"{first} put {key}/a 1\n"
            second = client.kv.put(f"{key}/b", "two")
            client.kv.delete(f"{key}/a")

            assert watcher.stdout.readline() == f"{second} put {key}/b two\n"
            assert watcher.stdout.readline().endswith(f" rm {key}/a\n")
        finally:
            watcher.terminate()

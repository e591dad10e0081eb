"""The library under real gevent, and under gunicorn's gevent workers."""

import socket
import subprocess
import sys
import urllib.request

import pytest

from tests.system.harness import TIMEOUT
from tests.system.library.rigs import ROOT, Program, add_user, at_once, is_free

pytestmark = pytest.mark.thorough


def run_patched(cluster, *arguments):
    program = Program(cluster, "green", *arguments, stderr=subprocess.PIPE)
    try:
        output, errors = program.communicate(timeout=TIMEOUT)
    finally:
        program.kill()
    assert (output, program.returncode) == ("done\n", 0), errors
    assert "Traceback" not in errors


@pytest.mark.parametrize("when", ["before", "after"])
def test_under_gevent_a_call_blocks_only_its_own_greenlet(shared, client, key, tmp_path, when):
    run_patched(shared, when, "clients", add_user(client, "writer", tmp_path)[1], key)

    assert is_free(client, key)


def test_under_gevent_a_lock_is_renewed_while_no_greenlet_runs(shared, client, key, tmp_path):
    run_patched(shared, "before", "renews", add_user(client, "writer", tmp_path)[1], key)


def test_under_gevent_closed_clients_do_not_pile_up_threads_or_descriptors(shared, client, key, tmp_path):
    run_patched(shared, "before", "leaks_nothing", add_user(client, "writer", tmp_path)[1], key)


@pytest.mark.parametrize("when", ["before", "after"])
def test_replicas_work_under_gevent(cluster, tmp_path, when):
    run_patched(cluster, when, "replicas", tmp_path)


@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["plain", "preload"])
def test_gunicorns_gevent_workers_share_a_lock(shared, client, key, tmp_path, options):
    client.kv.put(key, "0")
    credentials = str(add_user(client, "writer", tmp_path)[1])
    env = shared.env | {"RAFTCTL_CREDENTIALS": credentials, "KEY": key, "HOME": str(tmp_path)}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "-k", "gevent", "-w", "2", "-b", f"fd://{listener.fileno()}"]
        command += [*options, "tests.system.library.programs.green_service"]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = subprocess.Popen(command, cwd=ROOT, env=env, pass_fds=[listener.fileno()], stderr=subprocess.PIPE)
    try:
        counts = at_once(lambda _: int(opener.open(url, timeout=TIMEOUT).read()), range(16))
    finally:
        server.terminate()
        log = server.communicate(timeout=TIMEOUT)[1].decode()

    assert sorted(counts) == list(range(1, 17))
    assert "Traceback" not in log
    assert "SIGKILL" not in log

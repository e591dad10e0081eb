"""Finding and signalling a task's processes, on every Python build and even when process IDs are reused."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from raftctl.runner.drivers.programs import Programs
from raftctl.runner.linux import libc, processes, strays
from raftctl.runner.linux.async_io import await_exit
from raftctl.runner.supervisor import protocol
from raftctl.runner.task_directory import Launch

_OWN_IDS = "unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"
_REUSE = """
import os, subprocess, time
from raftctl.runner.linux import strays
from raftctl.runner.supervisor import protocol
from raftctl.runner.task_directory import Launch

launch = Launch("t", [], {protocol.LINEAGE: "ours"})
earlier = subprocess.Popen(["sleep", "60"])
assert strays.kill(launch) == 0
earlier.kill(), earlier.wait(), time.sleep(0.05)  # Start times are kept in hundredths of a second.
with open("/proc/sys/kernel/ns_last_pid", "w") as file:
    file.write(str(earlier.pid - 1))
stray = subprocess.Popen(["sleep", "60"], env=os.environ | launch.env)
assert stray.pid == earlier.pid
print(strays.kill(launch), stray.poll())
"""
_LEADERLESS = """
import ctypes, threading, time

def outlive():
    while open("/proc/self/stat").read().split()[2] != "Z":
        time.sleep(0.01)
    print(flush=True)
    time.sleep(60)

threading.Thread(target=outlive).start()
ctypes.CDLL(None).pthread_exit(None)
"""


@pytest.fixture
def launch(tmp_path):
    return Launch("t", [], {protocol.LINEAGE: str(tmp_path)})


@pytest.fixture
def start(launch):
    started = []

    def start(*command):
        """Returns once it has written a line."""
        started.append(subprocess.Popen(command, env=os.environ | launch.env, stdout=subprocess.PIPE))
        started[-1].stdout.readline()
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


async def test_a_python_built_against_old_headers_as_condas_is_will_do(launch, start, monkeypatch):
    for module, name in (os, "pidfd_open"), (signal, "pidfd_send_signal"), (os, "memfd_create"):
        monkeypatch.delattr(module, name, raising=False)
    child, stray = (start("sh", "-c", "echo; exec sleep 60") for _ in range(2))

    assert processes.signal_tree(child.pid, signal.SIGTERM) == 1
    await await_exit(child.pid)
    assert strays.kill(launch) == 1
    assert (child.poll(), stray.poll()) == (-signal.SIGTERM, -signal.SIGKILL)
    assert await Programs().run("cat", feed=b"its input") == b"its input"


def test_a_process_outside_the_tree_is_not_signalled_and_neither_are_its_children(start):
    shell = start("sh", "-c", "(sleep 60 & echo; wait) & wait")
    tree = list(processes.walk([shell.pid]))
    assert len(tree) == 3 and tree == list(processes.walk([shell.pid], processes.snapshot()))

    assert processes.signal_tree(tree[1], signal.SIGCONT) == 0
    assert processes.signal_tree(tree[1], signal.SIGCONT, parent=shell.pid) == 2
    assert processes.signal_tree(tree[2], signal.SIGKILL, parent=tree[1]) == 1


async def test_no_task_is_started_where_its_processes_could_not_be_ended(host, monkeypatch):
    def lacking(_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(libc, "pidfd_open", lacking)

    ending = await host.attempt(["true"]).run()

    assert ending.state == "failed" and "Linux 5.3" in ending.reason
    assert not host.directory.is_claimed()


def test_a_stray_is_found_under_an_id_that_an_earlier_search_saw_in_other_hands():
    if subprocess.run([*_OWN_IDS, "test", "-w", "/proc/sys/kernel/ns_last_pid"]).returncode:
        pytest.skip("it takes a PID namespace to choose a process's ID")

    assert subprocess.check_output([*_OWN_IDS, sys.executable, "-c", _REUSE], text=True) == "1 -9\n"


def test_a_stray_whose_first_thread_has_ended_only_looks_like_a_zombie(launch, start):
    start("sh", "-c", '"$@" & exec sleep 60', "-", sys.executable, "-c", _LEADERLESS)

    assert strays.kill(launch) == 2


def test_a_stray_is_found_during_an_exec_when_it_shows_no_environment(launch, start):
    again = 'exec sh -c "$0" "$0"'

    for _ in range(20):
        start("sh", "-c", f"echo; {again}", again)
        assert strays.kill(launch) == 1

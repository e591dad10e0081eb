"""Gives a task's old process IDs and its socket to unrelated processes, and prints what the daemon then does.

This script runs as process 1 of a PID namespace.
"""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

from tests.system.faults.host import system
from tests.system.harness import Cluster, eventually
from tests.system.runner.helpers import ended, started, submit
from transports import unix


def unrelated_process_at(pid, directory):
    """Start a process with this ID. It blocks every signal that it can, so any that it is sent remains pending."""

    def block():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())

    Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1))
    stranger = subprocess.Popen(["sleep", "600"], cwd=directory, start_new_session=True, preexec_fn=block)
    assert stranger.pid == pid
    return stranger


def is_untouched(stranger):
    status = Path(f"/proc/{stranger.pid}/status").read_text()
    pending = [int(mask, 16) for mask in re.findall(r"(?:SigPnd|ShdPnd):\s+(\w+)", status)]
    return pending == [0, 0] and "(sleeping)" in status


def are_reaped(pids):
    """Reap the children that have exited. The harness's fork server is a child too, and lives on."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return not any(map(psutil.pid_exists, pids))


def main(root, reboots):
    if os.getpid() != 1:
        raise RuntimeError("this must have a PID namespace of its own")
    cluster = Cluster(root)
    node = cluster.add()
    with node.connect() as client:
        [task] = started(client.jobs, name := submit(client.jobs, ["sleep", "600"], on_lost="fail"))
    old_pids, directory = [psutil.Process(task.pid).ppid(), task.pid], node.data_dir / "tasks" / task.id
    node.kill()
    os.kill(old_pids[0], signal.SIGKILL)  # First, or it might live to record the death of its payload.
    cluster.close()
    eventually(lambda: are_reaped(old_pids))
    if reboots:  # This /proc is the namespace's own, and goes with it.
        (root / "boot_id").write_text(f"{uuid.uuid4()}\n")
        system("mount", "--bind", root / "boot_id", "/proc/sys/kernel/random/boot_id")
    strangers = [unrelated_process_at(pid, directory) for pid in old_pids]

    with unix.bind(directory / "socket") as listener:
        node.start()
        with node.connect() as client:
            state = ended(client.jobs, name).state
        node.stop("--kill-tasks")
        dialled = bool(select.select([listener], [], [], 0)[0])
    print(json.dumps({"state": state, "untouched": list(map(is_untouched, strangers)), "dialled": dialled}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] == "True")

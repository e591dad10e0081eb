"""Three nodes checksum Python's standard library, lose their leader halfway, and still get the right answer.

Run it with `make demo`, or anywhere that `raftctl` is on PATH. It uses only loopback and a temporary directory.
"""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

HOSTS = {"ada": "127.0.0.11", "bob": "127.0.0.12", "cyd": "127.0.0.13"}
FILES = 400
JOB = "checksums"

interruptions: list[int] = []
"""The signals received so far. They take effect between commands, so that the clean-up finds no half-started node."""


def main() -> None:
    with scratch_directory():
        step("Form a cluster of three managers")
        form_cluster()
        show("ada", "node", "ls")
        leader = query("ada", "status")["leader"]
        pid = query(leader, "status")["node"]["pid"]
        follower = next(name for name in HOSTS if name != leader)

        files = library_files()
        Path("files.txt").write_text("".join(f"{file}\n" for file in files))
        step(f"Checksum {len(files)} files, through {follower}")
        run = command(follower, "run", "--name", JOB, "--each", "files.txt", "--", "sha256sum", "{}")
        print(f"$ {shlex.join(run)} > sums.txt")
        with open("sums.txt", "wb") as sums, background(run, stdout=sums, stderr=subprocess.PIPE, text=True) as job:
            wait_until(lambda: slots_done(follower) >= len(files) // 4 or job.poll() is not None)

            step(f"Kill the leader, {leader}, with SIGKILL")
            os.kill(pid, signal.SIGKILL)
            progress = query(follower, "job", "inspect", JOB)  # A request waits through the election.
            if not progress["running"]:
                sys.exit("The job had ended before the leader was killed, so this run shows nothing.")
            print(f"{progress['completed']} slots are done and {progress['running']} are running.")
            print(f"{query(follower, 'status')['leader']} leads now.")

            step(f"Start {leader} again, and let the job finish")
            show(leader, "start")
            wait_until(lambda: job.poll() is not None)
            if job.returncode:
                sys.exit(f"The job failed:\n{job.communicate()[1]}")

        step("See who did what")
        tasks = query(leader, "task", "ls", JOB)
        for node, count in sorted(Counter(task["node"] for task in tasks).items()):
            print(f"{node}  {count:4} tasks  {'#' * (count * 60 // len(tasks))}")
        print(f"{len(tasks)} tasks for {len(files)} files.")
        show(leader, "check")

        step("Compare with a local sha256sum")
        if Path("sums.txt").read_bytes() != subprocess.check_output(["sha256sum", *files]):
            sys.exit("The outputs differ.")
        print(f"All {len(files)} checksums match, in the same order.")


def form_cluster() -> None:
    """Start the three nodes. The node TTL is long, so that the killed leader keeps its tasks even on a busy machine."""
    first, *others = HOSTS
    show(first, "bootstrap", *node_options(first), "--node-ttl", "2m", stdout=subprocess.DEVNULL)
    for name in others:
        invite = query(first, "invite")
        show(name, "join", invite["peer"], *node_options(name), input=invite["code"].encode())


def node_options(name: str) -> list[str]:
    """Return a node's options: a free port, and two cores, so that the job's concurrency is the same on any machine."""
    return ["--name", name, "--listen", f"{HOSTS[name]}:0", "--cpu", "2"]


def library_files() -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    sources = [*library.glob("*.py"), *library.glob("*/*.py")]
    return sorted(str(path) for path in sources if path.is_file())[:FILES]


def slots_done(node: str) -> int:
    return sum(job["completed"] for job in query(node, "job", "ls"))


def wait_until(condition: Callable[[], bool]) -> None:
    while not condition():
        leave_if_interrupted()
        time.sleep(0.02)


def leave_if_interrupted() -> None:
    if interruptions:
        sys.exit(128 + interruptions[0])


def command(node: str, *arguments: str) -> list[str]:
    """Return a `raftctl` command for one node. On separate machines, the nodes would not need `-d`."""
    return ["raftctl", "-d", node, *arguments]


def show(node: str, *arguments: str, **options: Any) -> None:
    print(f"$ {shlex.join(command(node, *arguments))}", flush=True)
    finish(command(node, *arguments), **options)


def query(node: str, *arguments: str) -> Any:
    return json.loads(finish(command(node, "--format", "json", *arguments), stdout=subprocess.PIPE))


def finish(arguments: list[str], **options: Any) -> bytes:
    """Run a command and return its output. It runs in its own session, so the terminal's Ctrl-C does not reach it."""
    done: subprocess.CompletedProcess[bytes] = subprocess.run(arguments, start_new_session=True, **options)
    leave_if_interrupted()
    if done.returncode:
        sys.exit(f"`{shlex.join(arguments)}` exited with code {done.returncode}.")
    return done.stdout


@contextlib.contextmanager
def background(arguments: list[str], **options: Any) -> Iterator[subprocess.Popen[Any]]:
    with subprocess.Popen(arguments, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def step(title: str) -> None:
    print(f"\n== {title}", flush=True)


@contextlib.contextmanager
def scratch_directory() -> Iterator[None]:
    """Work in a temporary directory. When the block ends, stop the nodes in it and remove it."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: interruptions.append(number))
    with tempfile.TemporaryDirectory(prefix="raftctl-demo-") as directory, contextlib.chdir(directory):
        try:
            yield
        finally:
            stops = [command(name, "stop", "--kill-tasks") for name in HOSTS if Path(name).exists()]
            for process in [
                subprocess.Popen(stop, stderr=subprocess.DEVNULL, start_new_session=True) for stop in stops
            ]:
                process.wait()
            step("The nodes are stopped, and their data is removed")


if __name__ == "__main__":
    main()

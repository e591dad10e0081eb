"""The guard of a command that runs under a lock, at moments that `raftctl lock` meets only by chance."""

import os
import subprocess
import sys

from raftctl.runner.linux import locked_command
from tests.system.harness import eventually, is_alive

FAMILY = "sleep 60 & echo $$ $!; wait"

# The first look at the processes finds none, as when one forks and exits during it.
GUARD_THAT_OVERLOOKS = """
import runpy, sys
from raftctl.runner.linux import processes
all_pids = processes.all_pids
def overlook():
    processes.all_pids = all_pids
    return []
processes.all_pids = overlook
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""

# It dies as soon as it has sent a SIGKILL.
HOLDER_THAT_DIES = """
import asyncio, os, signal
from raftctl.runner.linux.locked_command import LockedCommand
kill = os.kill
def kill_and_die(pid, number):
    kill(pid, number)
    if number == signal.SIGKILL:
        os._exit(9)
os.kill = kill_and_die
async def main():
    child = LockedCommand(["sh", "-c", "trap '' TERM; sleep 60 & echo $!; sleep 60 & echo $!"], os.environ)
    await child.wait()
    await child.end(0)
asyncio.run(main())
"""


def parent_of_guard(*python_options, report):
    script = f'family=$1; shift; "$@" $$ {report} sh -c "$family" & wait'
    command = ["sh", "-c", script, "sh", FAMILY, sys.executable, "-P", *python_options, locked_command.__file__]
    return subprocess.Popen(command, pass_fds=[report], stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def assert_all_dies_with(parent):
    family = [int(pid) for pid in parent.stdout.readline().split()]

    parent.kill()

    eventually(lambda: not any(map(is_alive, family)), timeout=30)
    assert (len(family), parent.stderr.read()) == (2, b"")


def test_the_guard_does_its_work_although_nobody_reads_its_report():
    """A killed process closes its files before its children are told of its death."""
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb"), parent_of_guard(report=writing) as parent:
        assert_all_dies_with(parent)


def test_the_guard_looks_again_while_it_has_children():
    with (
        open(os.devnull, "wb") as report,
        parent_of_guard("-c", GUARD_THAT_OVERLOOKS, report=report.fileno()) as parent,
    ):
        assert_all_dies_with(parent)


def test_the_guard_finishes_the_killing_that_its_parent_began():
    with subprocess.Popen([sys.executable, "-c", HOLDER_THAT_DIES], stdout=subprocess.PIPE) as holder:
        left = [int(holder.stdout.readline()) for _ in range(2)]

        eventually(lambda: not any(map(is_alive, left)), timeout=30)

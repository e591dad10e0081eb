"""A real supervisor enforces the end of its task's lease, with no help from a daemon.

A lease here must cover the fork server's start and the sync of the claim, which can take seconds on a busy machine.
"""

import time

import psutil
import pytest

from raftctl.runner.supervisor import client
from raftctl.runner.task_directory import LaunchFence
from tests.raftctl.host import IDLE, until
from tests.system.processes import is_alive

DEAF = ["sh", "-c", f"trap 'echo told' TERM; setsid sh -c \"trap '' TERM; echo \\$$; {IDLE}\" & {IDLE}"]
"""It notes its stop signal and goes on, and so does a child that has left its session."""


def now():
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@pytest.mark.thorough
async def test_a_task_is_told_to_stop_and_is_wholly_gone_when_its_lease_ends_whatever_its_grace(host):
    fence = LaunchFence(now() + 5, warning=2.5, last_moment=1.5)

    ending = await host.attempt(DEAF, grace=600, fence=fence).run()

    child, told = host.stdout().split()
    assert (ending.state, ending.reason) == ("lost", "it was stopped, because its lease could not be renewed")
    assert (told, is_alive(int(child))) == (b"told", False)
    assert host.directory.final_state()  # So the supervisor had finished before the kernel's timer.


async def test_a_task_whose_lease_is_about_to_end_never_starts(host, gate, gated):
    ending = await host.attempt(gated, fence=LaunchFence(now() + 5, warning=10, last_moment=1)).run()

    assert (ending.state, gate.runs()) == ("lost", [])


async def test_a_renewal_puts_the_end_off_and_a_late_one_never_brings_it_forward(host, gate, gated):
    fence = LaunchFence(now() + 3, warning=0.1, last_moment=0.05)
    payload = await host.abandon(gated, fence=fence)

    async with client.connect(host.directory) as connection:
        connection.extend_fence(now() + 600)
        connection.extend_fence(fence.until)
        await until(lambda: now() > fence.until + 0.05)

    assert is_alive(payload.pid)
    gate.open()
    assert (await host.successor().run()).state == "succeeded"


@pytest.mark.thorough
async def test_the_kernel_ends_the_payloads_group_if_the_supervisor_is_frozen(host):
    fence = LaunchFence(now() + 3, warning=0.1, last_moment=0.05)
    payload = await host.abandon(["sh", "-c", "sleep 600 & echo $!; wait"], fence=fence)
    child = psutil.Process(int(await host.first_output()))

    payload.parent().suspend()

    await until(lambda: not is_alive(payload.pid) and not is_alive(child.pid))
    assert fence.until <= now() < fence.until + 1
    assert (await host.successor().run()).state == "lost"

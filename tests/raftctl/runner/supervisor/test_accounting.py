"""A supervisor measures the CPU time and the peak memory of all of a task's processes, and of nothing else."""

import sys

import pytest

from raftctl.runner.supervisor.accounting import UsageMeter

MIB = 2**20
BURN = "while time.process_time() < 0.2: pass"


def python(code):
    return [sys.executable, "-IS", "-c", f"import os, signal, time\nMIB = 2**20\n{code}"]


@pytest.mark.parametrize("command", [["true"], ["sleep", "0.1"]])
async def test_a_small_task_is_not_charged_for_the_supervisor_that_it_was_forked_from(host, command):
    report = await host.attempt(command).run()

    assert report.peak_memory < 4 * MIB
    assert report.cpu_seconds < 0.1


async def test_a_brief_peak_in_a_grandchild_is_counted(host):
    report = await host.attempt(["sh", "-c", '"$@"; true', "sh", *python("b'x' * 80 * MIB")]).run()

    assert 80 * MIB < report.peak_memory < 100 * MIB


@pytest.mark.thorough
async def test_a_process_tree_is_added_up_with_its_shared_pages_counted_once(host):
    code = f"""
shared, (ready, tell) = b'x' * (40 * MIB), os.pipe()
for _ in range(3):
    if not os.fork():
        own = b'y' * (30 * MIB)
        {BURN}
        os.write(tell, b'.'); time.sleep(600)
for _ in range(3): os.read(ready, 1)
time.sleep(2.5)  # Longer than any pause between samples.
"""
    report = await host.attempt(python(code)).run()

    assert 130 * MIB < report.peak_memory < 155 * MIB
    assert 0.6 <= report.cpu_seconds < 2


async def test_a_task_that_is_killed_after_a_restart_of_its_daemon_keeps_its_usage(host):
    code = f"signal.signal(15, signal.SIG_IGN); b'x' * 60 * MIB\n{BURN}\nprint(flush=True); time.sleep(600)"
    await host.abandon(python(code), grace=0)
    await host.first_output()

    (successor := host.successor()).stop()
    report = await successor.run()

    assert (report.state, report.exit_code) == ("stopped", 137)
    assert report.cpu_seconds >= 0.2
    assert 60 * MIB < report.peak_memory < 80 * MIB


async def test_a_command_that_never_started_has_no_usage(host):
    report = await host.attempt(["no-such-program"]).run()

    assert (report.cpu_seconds, report.peak_memory) == (None, None)


@pytest.mark.parametrize(
    ("name", "content"), [("cpuacct.usage", "9000500000000\n"), ("cpu.stat", "usage_usec 9000500000\nuser_usec 1\n")]
)
def test_a_cgroup_of_either_version_supplies_the_cpu_time_that_nobody_waited_for(tmp_path, name, content):
    (tmp_path / name).write_text(content)

    meter = UsageMeter([str(tmp_path / "another controller"), str(tmp_path)], is_container=False)

    assert meter.totals()["cpu_seconds"] == 9000.5

"""A supervisor enforces a memory limit that no cgroup does, and kills no task that is within it."""

import sys

import pytest

from raftctl.runner.linux import libc

LIMIT = 64 * 2**20
KILLED = ("failed", 137, "out of memory: killed at its limit of 64 MiB")


def python(code):
    return [sys.executable, "-IS", "-c", f"import mmap, os, subprocess, time\nMIB = 2**20\n{code}"]


def outcome(report):
    return report.state, report.exit_code, report.reason


@pytest.mark.parametrize(
    "code",
    [
        "held = b'x' * 200 * MIB",
        "held = mmap.mmap(-1, 200 * MIB)\nfor _ in range(200): held.write(b'x' * MIB)",
        "for _ in range(3):\n    if not os.fork(): break\nelse: os.wait(); os.kill(0, 9)\nheld = b'x' * 30 * MIB",
    ],
    ids=["private", "shared", "three processes together"],
)
async def test_a_task_past_its_memory_limit_is_killed_without_a_cgroup(host, code):
    report = await host.attempt(python(f"{code}\ntime.sleep(20)"), memory_limit=LIMIT).run()

    assert outcome(report) == KILLED


async def test_only_the_largest_process_is_killed_even_if_it_has_left_its_session(host):
    hog = python("held = b'x' * 200 * MIB; time.sleep(20)")

    report = await host.attempt(["sh", "-c", 'setsid -w "$@"; echo $?', "sh", *hog], memory_limit=LIMIT).run()

    assert (report.state, host.stdout()) == ("succeeded", b"137\n")
    assert [note for note in report.notes if "1 of its processes" in note]


@pytest.mark.parametrize(
    "code",
    [
        "for _ in range(6):\n    if not os.fork(): time.sleep(1); os._exit(0)\nfor _ in range(6): os.wait()",
        "file = open('big', 'w+b'); file.truncate(200 * MIB)\n"
        "mapped = mmap.mmap(file.fileno(), 0); mapped[::4096]; time.sleep(1)",
        "reserved = mmap.mmap(-1, 4096 * MIB); time.sleep(0.5)",
        # Opening the FIFO blocks, so this child stays between `vfork` and `exec`.
        "os.mkfifo('fifo'); subprocess.Popen('sleep 1; : > fifo', shell=True)\n"
        "os.posix_spawnp('true', ['true'], os.environ, file_actions=[(os.POSIX_SPAWN_OPEN, 9, 'fifo', 0, 0)])",
    ],
    ids=["pages that forks share", "a mapped file", "untouched memory", "a child of vfork"],
)
async def test_memory_that_a_cgroup_would_not_count_gets_no_task_killed(host, tmp_path, code):
    if "'big'" in code and libc.is_tmpfs(str(tmp_path)):
        pytest.skip("needs a temporary folder that is not in memory")

    report = await host.attempt(python(f"held = b'x' * 40 * MIB\n{code}"), memory_limit=LIMIT).run()

    assert (report.state, report.notes) == ("succeeded", ())

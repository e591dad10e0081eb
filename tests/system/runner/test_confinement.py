"""Tasks' limits and users, with real cgroups and real accounts."""

import os
import pwd
import shutil
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from raftctl.runner.linux import cgroups
from raftctl.runner.task_directory import SHARED_ROOT, TaskDirectory
from statemachine.model.jobs.spec import Limits
from tests.system.faults.host import require_root_and
from tests.system.harness import TIMEOUT, Cluster, eventually, is_alive
from tests.system.runner.helpers import ended, started, stdout, submit

ALL = {"cpu": 0.5, "memory": "64MiB", "processes": 20}


def groups_of(task):
    return [Path(group) for group in cgroups.Cgroups.discover().plan(task, Limits(1, 1, 1)).groups]


@pytest.fixture(scope="module")
def node():
    """Yield a node whose data directory has world-searchable parents, so that only its own modes keep others out."""
    require_root_and()
    root = Path(tempfile.mkdtemp(prefix="raftctl-test-", dir=SHARED_ROOT))
    root.chmod(0o755)
    try:
        with Cluster(root) as cluster:
            yield (made := cluster.add("--cpu", "2"))
            made.stop("--kill-tasks")
    finally:
        for path in root.glob("*/tasks/*/"):
            cgroups.remove(map(str, groups_of(path.name)))
            TaskDirectory(path).remove()
        shutil.rmtree(root)


@pytest.fixture
def jobs(node):
    with node.connect() as client:
        yield client.jobs


@pytest.fixture
def limited(node, jobs):
    if not (detail := node.check("limits").detail).startswith("enforced"):
        pytest.skip(f"limits are {detail}")
    return jobs


def test_a_task_past_its_memory_is_killed_and_reported_as_out_of_memory(limited):
    task = ended(limited, submit(limited, [sys.executable, "-c", "b'x' * 2**28"], resources={"memory": "32MiB"}))

    assert (task.state, task.exit_code, task.reason) == ("failed", 137, "out of memory: killed at its limit of 32 MiB")


def test_a_limited_task_that_is_killed_otherwise_is_not_out_of_memory(limited):
    assert ended(limited, submit(limited, "kill -KILL $$", resources=ALL)).reason == "exit code 137 (SIGKILL)"


def test_a_task_gets_no_more_cpu_than_it_states(limited):
    spin = "import time\nt, c = time.monotonic(), time.process_time()\nwhile time.process_time() < c + 0.1: pass\n"
    command = [sys.executable, "-IS", "-c", f"{spin}print(time.monotonic() - t)"]

    task = ended(limited, submit(limited, command, resources={"cpu": 0.1}))

    assert float(stdout(limited, task)) > 0.6


def test_a_task_cannot_fork_past_its_limit(limited):
    script = "for n in 1 2 3 4 5 6 7 8; do sleep 600 & echo $n; done"

    task = ended(limited, submit(limited, script, resources={"processes": 4}))

    assert (task.state, stdout(limited, task).split()) == ("failed", ["1", "2", "3"])


def test_a_task_that_states_no_limit_gets_no_cgroup(limited):
    task = ended(limited, submit(limited, ["cat", "/proc/self/cgroup"]))

    assert stdout(limited, task) == Path("/proc/self/cgroup").read_text()


def test_tasks_that_end_or_fail_to_start_leak_no_cgroup(limited):
    names = [submit(limited, command, resources=ALL, retries=2) for command in ("sleep 600 &", ["no-such-program"])]

    assert [limited.wait(name, TIMEOUT).state for name in names] == ["succeeded", "failed"]
    tasks = [task for name in names for task in limited.tasks(name)]
    assert [group for task in tasks for group in groups_of(task.id) if group.exists()] == []


def test_a_killed_supervisor_leaves_no_cgroup_and_no_process_that_hid_in_it(limited):
    script = "(setsid env -i /bin/sh -c 'echo $$; exec /bin/sleep 60' &); exec sleep 600"
    [task] = started(limited, name := submit(limited, script, resources=ALL, on_lost="fail"))
    hidden = int(eventually(lambda: stdout(limited, task)))
    assert all(group.exists() for group in groups_of(task.id))

    psutil.Process(task.pid).parent().kill()

    assert (ended(limited, name).state, is_alive(hidden)) == ("lost", False)
    assert [group for group in groups_of(task.id) if group.exists()] == []


def test_another_user_has_its_own_directory_and_cannot_reach_the_nodes_socket_or_keys(node, jobs, tmp_path):
    (shipped := tmp_path / "shipped").write_text("shipped\n")
    [socket] = [path for path in node.data_dir.iterdir() if path.is_socket()]
    private = f"{socket} {node.data_dir}/node.key {node.data_dir}/raft/log {node.data_dir}/tasks/$RAFTCTL_TASK"
    script = (
        "set -e; id -u; id -G; echo $USER; echo more >> shipped; cat shipped > /dev/stdout; "
        f"ls -d {node.data_dir}; for path in {private}; do stat $path 2>&1 | grep -c 'Permission denied'; done"
    )

    task = ended(jobs, submit(jobs, script, user="nobody", files=[shipped], env={"LC_ALL": "C"}))

    nobody = pwd.getpwnam("nobody")
    identity = [str(nobody.pw_uid), str(nobody.pw_gid), "nobody"]
    assert stdout(jobs, task).split() == [*identity, "shipped", "more", str(node.data_dir), *"1111"]


@pytest.mark.thorough
def test_another_users_directory_is_private_and_goes_with_its_job(jobs):
    work = Path(stdout(jobs, ended(jobs, name := submit(jobs, "pwd -P", user="nobody"))).strip())
    assert (work.stat().st_mode & 0o777, work.owner(), work.parent.stat().st_uid) == (0o700, "nobody", os.geteuid())

    jobs.remove(name)

    eventually(lambda: not work.parent.exists())


def test_a_user_that_does_not_exist_fails_the_task_with_the_reason(jobs):
    task = ended(jobs, submit(jobs, ["true"], user="no-such-user"))

    assert (task.state, task.reason) == (
        "failed",
        "cannot prepare the task: there is no user no-such-user on this node",
    )


@pytest.mark.thorough
def test_a_missing_command_is_called_so_although_the_user_may_not_search_all_of_the_path(jobs, tmp_path):
    (tmp_path / "private").mkdir(mode=0o700)
    task = ended(jobs, submit(jobs, ["no-such"], user="nobody", env={"PATH": f"{tmp_path}/private:/usr/bin"}))

    assert (task.exit_code, task.reason) == (127, "cannot run no-such: command not found")

"""An ordinary user's node, on a machine where logind has `KillUserProcesses=yes`."""

import json
import shlex

import pytest

from tests.vm import node as checks

_ADVICE = "raftctl systemd install"


@pytest.fixture(scope="module")
def node(machine):
    """A node that was started by hand, and then moved to user units with the commands that raftctl printed."""
    machine.run("raftctl bootstrap --listen 127.0.0.1:7445", login="alice")
    machine.until(lambda: machine.attempt("pgrep --uid alice --full raftctl[.]daemon").code == 1)
    printed = machine.run(f"{_ADVICE} 2>&1", login="alice")
    machine.run("\n".join(line for line in printed.splitlines() if line.startswith("  ")), login="alice")
    (made := checks.Node(machine, "alice", is_login=True)).await_health()
    yield made
    made.remove()
    machine.run("loginctl disable-linger alice")


def test_a_node_that_is_started_in_a_login_session_warns_that_it_will_die_and_watches_memory(machine):
    raftctl = "raftctl -d by-hand --request-timeout 60s"
    script = (
        f"{raftctl} --format json bootstrap --listen 127.0.0.1:7446\n"
        f"{raftctl} run --memory 32MiB --cpu 0.5 -- {shlex.join(checks.HOG)}"
    )

    done = machine.attempt(script, login="alice")

    assert [word for word in (_ADVICE, "KillUserProcesses", "limit of 32 MiB", "cpu") if word not in done.stderr] == []
    machine.until(lambda: not machine.is_alive(json.loads(done.stdout)["node"]["pid"]))


def test_a_node_that_is_started_in_a_delegated_scope_uses_cgroups(machine):
    raftctl = "raftctl -d in-scope --request-timeout 60s"
    script = (
        f"systemd-run --user --scope --property Delegate=yes {raftctl} bootstrap --listen 127.0.0.1:7447 >&2\n"
        f"{raftctl} run --memory 32MiB -- sh -c 'cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/memory.max'\n"
        f"{raftctl} stop"
    )

    assert machine.run(script, login="alice") == str(32 * checks.MIB)


def test_the_user_units_keep_a_node_and_its_tasks_through_a_logout(machine, node):
    machine.run("raftctl run --detach --name kept -- sleep 3000", login="alice")
    [task] = machine.until(lambda: [task for task in node.tasks("kept") if task["state"] == "running"])
    daemon = node.json("status")["node"]["pid"]
    bystander = machine.run("setsid sleep 3000 & echo $!", login="alice")

    machine.until(lambda: not machine.is_alive(bystander) and not machine.run("loginctl list-sessions --no-legend"))
    machine.run("sleep 12")  # Without lingering, logind stops a user's service manager 10 s after the last logout.

    assert machine.is_alive(daemon) and machine.is_alive(task["pid"])
    node.run("job stop kept")


def test_a_login_users_node_enforces_limits_with_cgroups_v2(node):
    checks.check_limits(node)


def test_restarting_the_user_unit_disturbs_no_task(node):
    checks.check_restarts(node)


def test_a_node_offers_what_the_users_slice_allows(node):
    checks.check_capacity(node)


def test_a_shutdown_gives_a_login_users_task_its_grace_and_the_node_starts_at_boot(node):
    checks.check_shutdown(node)

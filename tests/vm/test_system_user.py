"""The system units, for a node that runs as the user `raftctl`."""

import shlex

import pytest

from tests.system.manual import ROOT, blocks
from tests.vm import node as checks

[_CREDENTIAL] = [block for block in blocks(ROOT / "docs/machines.md", "ini") if "LoadCredential=" in block]


@pytest.fixture(scope="module")
def node(machine):
    yield (made := checks.install_system_units(machine, "raftctl"))
    made.remove()


def test_systemd_finds_no_fault_in_the_system_units(machine, node):
    assert machine.attempt("systemd-analyze verify raftctl.service raftctl-tasks.service") == (0, "", "")


def test_a_system_users_node_enforces_limits_with_cgroups_v2(node):
    checks.check_limits(node)


def test_restarting_the_system_unit_disturbs_no_task(node):
    checks.check_restarts(node)


def test_a_node_offers_what_its_slice_allows(node):
    checks.check_capacity(node)


def test_an_encryption_key_that_only_root_may_read_reaches_the_node_as_a_credential(machine, node):
    node.run("kv put canary kept-under-a-key")
    search = "grep -rq kept-under-a-key /var/lib/raftctl"
    assert machine.attempt(search).code == 0

    machine.run(
        "(umask 077; head -c 32 /dev/urandom | base64 > /etc/raftctl.key)\n"
        "mkdir /etc/systemd/system/raftctl.service.d\n"
        f"printf %s {shlex.quote(_CREDENTIAL)} > /etc/systemd/system/raftctl.service.d/key.conf\n"
        "systemctl daemon-reload; systemctl restart raftctl"
    )

    assert "/run/credentials/raftctl.service/raftctl.key" in node.await_health()["encryption"]
    assert (node.run("kv get canary"), machine.attempt(search).code) == ("kept-under-a-key", 1)


def test_a_shutdown_gives_a_task_one_signal_and_its_whole_grace_although_the_daemon_is_stopped(node):
    checks.check_shutdown(node, before=lambda: node.systemctl("stop raftctl"), resources=checks.LIMITS)

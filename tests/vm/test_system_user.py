"""The system units, for a node that runs as the user `raftctl`."""

import pytest

from tests.vm import node as checks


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


def test_a_shutdown_gives_a_task_one_signal_and_its_whole_grace_although_the_daemon_is_stopped(node):
    checks.check_shutdown(node, before=lambda: node.systemctl("stop raftctl"), resources=checks.LIMITS)

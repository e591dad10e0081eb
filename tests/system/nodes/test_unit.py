"""The systemd units. Their command lines are run as systemd would run them; `tests/vm/` has systemd do that."""

import configparser
import os
import pwd
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from raftctl.daemon.systemd import units
from tests.system.faults.host import require_root_and
from tests.system.harness import TIMEOUT, eventually
from tests.system.nodes.helpers import invite, undisturbed_tasks
from tests.system.runner.helpers import started, submit

EXAMPLES = Path(__file__).parents[3] / "docs/examples"


def install(node, folder, *options):
    """Install a node's units for the current user, and return the [Service] section of each."""
    node.run("systemd", "install", "--output", folder, "--run-as", pwd.getpwuid(os.geteuid()).pw_name, *options)
    parsers = [configparser.ConfigParser(interpolation=None, strict=False) for _ in units.NAMES]
    for parser, name in zip(parsers, units.NAMES, strict=True):
        parser.read(folder / name)
    return [parser["Service"] for parser in parsers]


def test_the_units_in_the_manual_are_those_that_the_manuals_commands_install():
    rendered = units.render(
        is_system=True, python="/opt/raftctl/bin/python3", data_dir="/var/lib/raftctl", user="raftctl"
    )

    assert {name: (EXAMPLES / name).read_text() for name in units.NAMES} == rendered


def test_installing_replaces_only_its_own_units_unless_forced(cluster, tmp_path):
    node, own = cluster.node(), tmp_path / "raftctl.service"
    node.data_dir.mkdir()
    own.write_text("[Service]\n")

    node.fails("unit_exists", "systemd", "install", "--output", tmp_path, naming=[own, "--force"])
    assert (own.read_text(), (tmp_path / "raftctl-tasks.service").exists()) == ("[Service]\n", False)

    assert node.json("systemd", "install", "--output", tmp_path, "--force")["changed"]
    assert not node.json("systemd", "install", "--output", tmp_path)["changed"]


def test_installing_gives_a_new_directory_to_its_user_and_an_existing_one_to_no_other(cluster, tmp_path):
    require_root_and()
    node, command = cluster.node(), ("systemd", "install", "--output", tmp_path / "units")
    node.fails("no_account", *command, "--run-as", "no-such-user", naming=["no-such-user"])
    assert not node.data_dir.exists()

    node.run(*command, "--run-as", "nobody")
    node.fails("wrong_owner", *command, "--run-as", "root", naming=[node.data_dir, "nobody"])

    assert node.json(*command)["user"] == "nobody"
    assert (node.data_dir.owner(), node.data_dir.stat().st_mode & 0o777) == ("nobody", 0o700)


def test_installing_warns_if_the_nodes_user_cannot_reach_the_installation(cluster, tmp_path):
    require_root_and()
    (tmp_path / "private").mkdir(mode=0o700)
    (tmp_path / "private/venv").symlink_to(sys.prefix)
    python = tmp_path / "private/venv/bin/python"

    def stderr(user):
        options = "--data-dir", tmp_path / user, "--output", tmp_path, "--run-as", user
        command = python, "-m", "raftctl", "systemd", "install", *options
        return subprocess.run(command, env=cluster.env, capture_output=True, text=True, check=True).stderr

    assert [str(python) in stderr(user) for user in ("nobody", "root")] == [True, False]


@pytest.mark.thorough
def test_a_path_is_escaped_in_a_unit_or_else_refused(cluster, tmp_path):
    service, _ = install(cluster.node(data_dir=tmp_path / "100% full"), tmp_path)
    assert shlex.split(service["Environment"])[0] == f"RAFTCTL_DATA_DIR={tmp_path}/100%% full"

    for name in ('a"b', "a\nb", "a$b"):
        (node := cluster.node(data_dir=tmp_path / name)).data_dir.mkdir()
        node.fails("invalid", "systemd", "install", "--output", tmp_path, exit_code=2)


@pytest.mark.thorough
@pytest.mark.parametrize("daemon", ["running", "stopped", "frozen"])
def test_a_task_that_a_shutdown_stops_gets_one_signal_and_is_rerun_without_using_a_retry(cluster, tmp_path, daemon):
    node, log = cluster.add(), tmp_path / "log"
    _, companion = install(node, tmp_path)
    script = (
        f"test $RAFTCTL_ATTEMPT = 1 || exit 0; trap 'echo signal >> {log}' TERM; echo ready > {log}; "
        f"sleep 600 & wait; sleep 1; echo done >> {log}; kill $!"
    )
    with node.connect() as client:
        started(client.jobs, name := submit(client.jobs, script, stop={"grace": "5m", "scope": "main"}))
    eventually(log.exists)
    {"running": lambda: None, "stopped": node.stop, "frozen": node.pause}[daemon]()

    command = [*shlex.split(companion["ExecStop"]), "--data-dir", node.data_dir]
    command += ["--request-timeout", "1s"] * (daemon == "frozen")
    assert (subprocess.run(command, env=node.env, timeout=TIMEOUT).returncode != 0) == (daemon == "frozen")

    assert log.read_text().split() == ["ready", "signal", "done"]
    if daemon == "frozen":
        node.kill()
    node.start()
    with node.connect() as client:
        client.jobs.wait(name, TIMEOUT)
        assert {task.attempt: task.state for task in client.jobs.tasks(name)} == {1: "lost", 2: "succeeded"}


@pytest.mark.thorough
def test_one_line_serves_the_first_boot_and_a_restart_which_leaves_tasks_running(pair, manager, gate, tmp_path):
    node, made = pair.node(), invite(manager)
    service, _ = install(node, tmp_path)
    assert service["KillMode"] == "process"
    arguments = f"join {made.peer} --name {node.name} --listen {node.listen}"
    words = shlex.split(service["ExecStart"].replace("$RAFTCTL_ARGS", arguments))
    env = node.env | {"RAFTCTL_DATA_DIR": str(node.data_dir), "RAFTCTL_JOIN_CODE": made.code}

    def start():
        daemon = subprocess.Popen(words, env=env, stdin=subprocess.DEVNULL)
        eventually(lambda: (node.data_dir / "node.json").exists() and (status := node.status()) and status.healthy)
        return daemon

    daemon = start()
    with undisturbed_tasks(manager, gate, node):
        daemon.terminate()
        assert daemon.wait(TIMEOUT) == 0

        assert start().pid == node.identify().pid

"""The remote client, with what macOS and Windows lack hidden. This is an imitation: no test runs on those systems."""

import importlib.metadata
import json
import subprocess

import pytest
from packaging.requirements import Requirement

from tests.system.harness import TIMEOUT
from tests.system.library.rigs import Program, add_user

pytestmark = [pytest.mark.thorough, pytest.mark.parametrize("system", ["darwin", "win32"])]

CLI = """
import json
from raftctl.cli.root import main
for arguments, expected in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as end:
        assert (end.code or 0) == expected, arguments
"""

CLIENT = """
from statemachine import *
import pkgutil, statemachine.client
for module in pkgutil.walk_packages(statemachine.client.__path__, "statemachine.client."):
    importlib.import_module(module.name)
with connect(credentials=sys.argv[1]) as cluster, cluster.lock("lock") as held:
    cluster.kv.put("key", "value", if_held=held)
    assert cluster.kv.mirror("key")["key"] == next(cluster.kv.watch("key")).value == b"value"
    cluster.ca.rotate()
for needs_a_node in (connect, lambda: Replica.bootstrap(sys.argv[2], listen="127.0.0.1:0")):
    try:
        needs_a_node()
    except Error as error:
        print(error.code)
"""


def run_on(system, cluster, code, *arguments):
    program = Program(cluster, "other_system", system, code, *arguments, stderr=subprocess.PIPE)
    try:
        output, errors = program.communicate(timeout=2 * TIMEOUT)
    finally:
        program.kill()
    assert program.returncode == 0, errors
    assert "Traceback" not in errors
    return output, errors


def test_the_client_needs_nothing_of_linux_and_a_replica_says_that_it_does(system, replicas, cluster, tmp_path):
    path = add_user(replicas.bootstrap(), "admin", tmp_path)[1]
    before = path.read_text()

    assert run_on(system, cluster, CLIENT, path, tmp_path / "new")[0].split() == ["needs_linux"] * 2
    assert path.read_text() != before  # It followed the rotation.


def test_remote_commands_need_nothing_of_linux_and_the_others_say_that_they_do(system, shared, client, key, tmp_path):
    path = add_user(client, "admin", tmp_path)[1]
    (tmp_path / "job.yaml").write_text(f"name: {key}\ncommand: [echo]\n")
    (tmp_path / "items").write_text("a\nb\nc\n")
    remote = [
        *["--help", "status", "node ls", "job ls", "locks ls", "user ls", "ca status", "secret ls", "disk ls"],
        *[f"kv put {key} value", f"kv get {key}", f"kv ls {key}", "events"],
        f"plan -f {tmp_path}/job.yaml",
        f"run --name {key} --each {tmp_path}/items -- echo from-the-task",
        f"job logs {key}",
        f"job rm {key}",
        f"user add {key} --role reader --output {tmp_path}/new.json",
    ]
    local = ["bootstrap --name a", "start", "systemd install", "lock name -- true", f"-d {tmp_path} status"]
    commands = [(["--credentials", str(path), *line.split()], 0) for line in remote]
    commands += [(line.split(), 1) for line in local]

    output, errors = run_on(system, shared, CLI, json.dumps(commands))

    assert output.count("from-the-task") >= 6
    assert errors.count("needs Linux") == len(local)


def test_uvloop_is_required_only_on_linux(system):
    [uvloop] = [each for each in map(Requirement, importlib.metadata.requires("raftctl")) if each.name == "uvloop"]

    assert uvloop.marker.evaluate({"sys_platform": "linux"})
    assert not uvloop.marker.evaluate({"sys_platform": system})

"""`make upgrade`: a real cluster of the last release, installed from its commit, is upgraded to this checkout."""

import json
import shutil
import subprocess
import sys
import urllib.request

import psutil
import pytest

from tests.system import harness
from tests.system.harness import Cluster, eventually
from tests.system.manual import ROOT

RELEASE, COMMIT = "0.1.0", "a8d6ee4db14902883e60ca8761d064da8ef5f571"
SERVICE = """
name: web
kind: service
command: exec {python} -m http.server --bind {host} "$RAFTCTL_PORT_HTTP"
constraints: {{node: n1}}
ports: {{http: {{publish: 18080}}}}
"""


def install(environment, commit, scratch):
    """Install a commit of this repository into a virtual environment, over whatever is there."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
    subprocess.run([environment / "bin/pip", "install", "--quiet", "--upgrade", scratch], check=True)


def join(cluster, role):
    """Through the installed command alone, so that the release's own client does the work."""
    first, node = cluster.nodes[0], cluster.node()
    invite = first.json("invite", "--role", role)
    node.run("join", invite["peer"], "--code", invite["code"], "--name", node.name, "--listen", node.listen)
    node.identify()
    return node


def kill_spawner(node):
    """Make the daemon start its spawner again, from the files that are installed now."""
    children = psutil.Process(node.pid).children()
    (spawner,) = [child for child in children if "supervisor.forking" in " ".join(child.cmdline())]
    spawner.kill()
    eventually(lambda: not harness.is_alive(spawner.pid))


def live_tasks(node, job):
    return [(task["id"], task["state"], task["pid"]) for task in node.json("task", "ls", job)]


def is_measured(manager, node):
    """Run a sweep on a node, and return whether its task's usage was recorded."""
    done = manager.run("run", "--format", "json", "--node", node.name, "--matrix", "n=1", "--", "true")
    return manager.json("task", "ls", json.loads(done.stdout)["name"])[0]["cpu_seconds"] is not None


@pytest.mark.timeout(600)
def test_a_cluster_is_upgraded_in_place_one_node_at_a_time_and_no_task_is_rerun(tmp_path, monkeypatch):
    environment, starts = tmp_path / "environment", tmp_path / "starts"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    install(environment, COMMIT, tmp_path / "source")
    monkeypatch.setattr(harness, "RAFTCTL", environment / "bin/raftctl")
    monkeypatch.chdir(tmp_path)

    with Cluster(tmp_path / "cluster") as cluster:
        first = cluster.add()
        cluster.nodes += [join(cluster, "manager"), join(cluster, "manager")]
        everyone = [*cluster.nodes, join(cluster, "runner")]
        first.run("kv", "put", "kept", "value")
        for node in everyone:
            script = f"echo {node.name} >> {starts}; until [ -e {tmp_path}/go ]; do sleep 0.1; done; echo done"
            first.run("run", "--detach", "--name", f"on-{node.name}", "--node", node.name, "--", "sh", "-c", script)
        eventually(lambda: all(live_tasks(first, f"on-{node.name}")[0][1] == "running" for node in everyone))
        before = [live_tasks(first, f"on-{node.name}") for node in everyone]
        assert {node["version"] for node in first.json("node", "ls")} == {RELEASE}

        install(environment, "HEAD", tmp_path / "source")

        # The release's daemons run on, and start their helper processes from the new files.
        kill_spawner(first)
        host = first.address.partition(":")[0]
        first.run("apply", "-f", "-", "--wait", input=SERVICE.format(python=sys.executable, host=host))
        assert urllib.request.urlopen(f"http://{host}:18080", timeout=10).status == 200

        for upgraded in (everyone[1], everyone[3], everyone[0], everyone[2]):
            upgraded.restart()
            for node in everyone:
                assert first.run("run", "--node", node.name, "--", "echo", node.name).stdout == f"{node.name}\n"
            first.await_links()
            assert first.json("check")["consistent"]
            assert [live_tasks(first, f"on-{node.name}") for node in everyone] == before

        assert RELEASE not in {node["version"] for node in first.json("node", "ls")}
        eventually(lambda: first.run("config", "set", "node-ttl", "20s", code=None).returncode == 0)
        for node in everyone:  # A runner whose usage was refused during the upgrade tries again after a while.
            eventually(lambda node=node: is_measured(first, node))
        (tmp_path / "go").touch()
        for node in everyone:
            first.run("job", "wait", f"on-{node.name}")
            assert first.run("job", "logs", f"on-{node.name}").stdout == "done\n"
            assert first.json("task", "ls", f"on-{node.name}")[0]["peak_memory"] is None
        assert sorted(starts.read_text().split()) == [node.name for node in everyone]
        assert first.run("kv", "get", "kept").stdout == "value"
        assert len(first.json("task", "ls", "web")) == 1

"""Services on real daemons, through updates, drains and deaths."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.system.harness import TIMEOUT, eventually, is_alive
from tests.system.services.rigs import Traffic, apply, free_port, get, host_of, running, web

pytestmark = pytest.mark.thorough


def test_no_request_fails_while_a_service_is_updated_and_nodes_are_drained(cluster):
    first, second = cluster.form(2).nodes
    runner, port = cluster.add_runner(), free_port()
    apply(first, web("1", replicas=3, publish=port), "--wait")

    with Traffic([host_of(first), host_of(second)], port) as traffic:
        apply(first, web("2", replicas=3, publish=port), "--wait")
        assert "Tasks left on n2: 1" in first.run("node", "drain", second.name).stderr
        runner.stop("--drain")

    assert traffic.errors == []
    assert set(traffic.answers) == {"1", "2"}
    assert [task.node for task in running(first)] == [first.name] * 3
    runner.start()
    assert [each["state"] for each in first.json("node", "ls")] == ["ready", "cordoned", "ready"]


def test_an_update_that_never_turns_healthy_rolls_back_with_the_leader_killed_halfway(cluster):
    leader, (witness, _) = cluster.form(3, node_ttl="2m").leader(), cluster.followers()
    apply(witness, web("1", replicas=2), "--wait")
    before = running(witness)
    witness.run("node", "cordon", leader.name)

    apply(witness, web("broken", replicas=2, update={"timeout": "10s"}))
    eventually(lambda: len(running(witness)) == 3)
    leader.kill()

    assert "rolled back" in witness.run("job", "wait", "web", code=1).stderr
    assert running(witness) == before
    assert "status 500" in witness.run("job", "why", "web").stdout


def test_after_a_rollback_applying_the_file_that_still_runs_succeeds(cluster):
    [manager] = cluster.form(1).nodes
    apply(manager, web("1"), "--wait")
    assert "rolled back" in apply(manager, web("broken", update={"timeout": "1s"}), "--wait", code=1).stderr

    reverted = apply(manager, web("1"), "--wait")

    assert "unchanged" in reverted.stdout
    assert "Service web is healthy" in reverted.stderr


def test_a_dead_nodes_replica_comes_up_elsewhere_and_the_count_is_exact_when_it_returns(cluster):
    [manager] = cluster.form(1, node_ttl="4s").nodes
    runner, port = cluster.add_runner(), free_port()
    apply(manager, web(replicas=2, publish=port), "--wait")
    [stranded] = [task for task in running(manager) if task.node == runner.name]

    with Traffic([host_of(manager)], port) as traffic:
        runner.kill()
        eventually(lambda: [each["node"] for each in manager.json("job", "addresses", "web")] == [manager.name] * 2)
        assert is_alive(stranded.pid)
        runner.start()
        eventually(lambda: not is_alive(stranded.pid))

    assert (traffic.errors, len(running(manager))) == ([], 2)
    assert manager.json("job", "inspect", "web")["healthy"] == 2


def test_a_daemon_that_restarts_keeps_its_tasks_with_their_ports_and_goes_on_checking_them(cluster):
    [node] = cluster.form(1).nodes
    apply(node, web(), "--wait")
    before = node.json("job", "addresses", "web")

    node.kill()
    node.start()
    assert node.json("job", "addresses", "web") == before

    (node.data_dir / "tasks" / before[0]["task"] / "work/sick").touch()
    eventually(lambda: node.json("job", "addresses", "web") == [])


def test_a_published_port_accepts_as_soon_as_start_has_returned(cluster, tmp_path):
    [node] = cluster.form(1).nodes
    apply(node, web(publish=(port := free_port())), "--wait")
    node.stop()
    slow_proxy = "import sys, time\nif 'raftctl.runner.proxy' in sys.orig_argv: time.sleep(0.5)"
    (tmp_path / "sitecustomize.py").write_text(slow_proxy)

    node.run("start", env=node.env | {"PYTHONPATH": str(tmp_path)})

    assert get(host_of(node), port) == "1"


def test_a_drain_that_cannot_move_a_task_says_why_and_leaves_the_daemon_running(cluster):
    [node] = cluster.form(1).nodes
    apply(node, web(), "--wait")
    before = running(node)

    refusal = node.run("stop", "--drain", "--deadline", "0", code=1, timeout=TIMEOUT).stderr

    assert "web: waiting for a healthy replacement: no node can take a task: 1 node is cordoned" in refusal
    assert (running(node), eventually(node.status).node.state) == (before, "draining")


def test_a_celery_worker_that_is_replaced_finishes_its_task_first(cluster, tmp_path):
    [manager], app = cluster.form(1).nodes, Path(__file__).with_name("celery_app.py")
    (tmp_path / "queue").mkdir()
    worker = {
        "name": "worker",
        "kind": "service",
        "command": [sys.executable, "-m", "celery", "-A", app.stem, "worker", "--concurrency=1"],
        "files": [str(app)],
        "env": {"BROKER": str(tmp_path)},
        "stop": {"grace": "60s"},
        "update": {"order": "stop-first"},
    }
    apply(manager, worker, "--wait")
    subprocess.run([sys.executable, app], env=os.environ | worker["env"], check=True, timeout=TIMEOUT)
    eventually((tmp_path / "started").exists)
    [old] = eventually(lambda: running(manager, "worker"))

    apply(manager, worker | {"env": worker["env"] | {"VERSION": "2"}})
    applied_at = time.time()
    eventually(lambda: not is_alive(old.pid))

    assert (tmp_path / "finished").exists(), manager.run("task", "logs", old.id, "--stderr").stdout
    assert float((tmp_path / "finished").read_text()) > applied_at
    assert (tmp_path / "started").read_text() == old.id


def test_a_service_that_keeps_crashing_leaves_only_its_last_failures_on_the_node(cluster):
    [manager] = cluster.form(1).nodes
    apply(manager, {"name": "loop", "kind": "service", "command": "echo $RAFTCTL_ATTEMPT >&2; exit 1"})

    with manager.connect() as client:
        eventually(lambda: any(task.attempt >= 5 for task in client.jobs.tasks("loop")))

    eventually(lambda: len(list(manager.data_dir.glob("tasks/*/stderr.0"))) == 2)
